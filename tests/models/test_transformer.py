"""The Transformer, its loss and its decoding, against versions written the slow and obvious way."""

import math
from itertools import product
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pytest
import torch

from rayrec.config.loading import load_config
from rayrec.data.rows import take_rows
from rayrec.distributed.process_group import ProcessGroup
from rayrec.models.seq2seq.beam_search import beam_search
from rayrec.models.seq2seq.packing import encoder_input, forced_input
from rayrec.models.seq2seq.tokens import END, MASK, PAD, START, TOKEN
from rayrec.ops import matmul
from rayrec.ops.attention import attend
from rayrec.ops.backend import fused_kernels, uses_onednn
from rayrec.ops.dropout import dropout_factors
from rayrec.runtime.network import build_network
from rayrec.tasks.seq2seq import decoding as seq2seq_decoding
from tests.helpers import loss_of

TINY = {"dim": 24, "heads": 2, "feed_forward": 32, "encoder_layers": 2, "decoder_layers": 2, "init_range": 0.2}
TO_DEVICE = ProcessGroup().to_device


def tiny_network(num_tokens=30, precision="fp32", **model):
    """A task and its tiny network, with dropout off."""
    features = {"vocabulary": {"kind": "ids", "size": num_tokens}, "read_masks": False}
    config = load_config({"task": "seq2seq", "features": features, "model": TINY | model, "train.precision": precision})
    task = config.build_task()
    network = build_network(config, task, ProcessGroup())
    network.model.eval()
    return task, network


def random_pairs(lengths, num_tokens=30):
    """A source and a target, which both end in END, for each pair of lengths."""
    random = np.random.default_rng(0)
    return [[[*random.integers(5, num_tokens, length).tolist(), END] for length in pair] for pair in lengths]


def rows_of(task, pairs):
    sources, targets = zip(*pairs, strict=True)
    table = pa.table({"src": sources, "prev_opt": [[START, *each[:-1]] for each in targets], "target": targets})
    return task.inputs.encoder("evaluate").encode(table)[0]


def bucket(distance):
    return distance if distance < 16 else min(31, int(16 + 16 * math.log(distance / 16) / math.log(8)))


def obvious_states(model, source, before):
    """The decoder's states [streams, steps, dim] for one example, whose decoder reads the tokens `before`."""
    config, dim = model.config, model.config.dim

    def block(module, x, inner):
        x = x + module.output(inner(module.norm(x) if config.norm_before else x))
        return x if config.norm_before else module.norm(x)

    def attention(module, x, memory, visible):
        """For each query, `visible` maps the keys that it sees to their distances."""
        asking, (keys, values) = module.queries(x), module.memory(memory).split(dim, 1)
        heads = [each.unflatten(1, (config.heads, -1)) for each in (asking[:, :dim], keys, values)]
        scores = torch.einsum("qhd,khd->qhk", *heads[:2]) / math.sqrt(dim / config.heads)
        buckets = torch.tensor(
            [[[bucket(distances.get(key, -1)) for key in range(len(keys))]] for distances in visible]
        )
        if asking.shape[1] > dim:
            scores = scores + asking[:, dim:].unflatten(1, (-1, 32)).take_along_dim(buckets.clamp(min=0), 2)
        return torch.einsum("qhk,khd->qhd", scores.where(buckets >= 0, -math.inf).softmax(2), heads[2]).flatten(1)

    def run(stack, vectors, positions, visible, memory=None):
        if config.ngram:
            x = stack.first_norm(vectors + stack.positions.weight[positions])
        else:
            angles = torch.tensor([[at * 10000 ** (-k / (dim / 2 - 1)) for k in range(dim // 2)] for at in positions])
            x = vectors * dim**0.5 + torch.cat([angles.sin(), angles.cos()], 1)
        for layer in stack.layers:
            x = block(layer.own, x, lambda x, own=layer.own: attention(own, x, x, visible))
            if memory is not None:
                x = block(layer.source, x, lambda x, own=layer.source: attention(own, x, memory, [whole] * len(x)))
            activation = getattr(torch.nn.functional, config.activation)
            x = block(layer.feed_forward, x, lambda x, own=layer.feed_forward, act=activation: act(own.input(x)))
        return stack.last_norm(x)

    whole, steps = dict.fromkeys(range(len(source)), 0), len(before)
    memory = run(model.encoder, model.tokens.weight[source], list(whole), [whole] * len(source))
    vectors, positions = [model.tokens.weight[before]], list(range(steps))
    visible = [{j: i - j for j in range(i + 1)} for i in range(steps)]
    for n in range(config.ngram):
        vectors.append(model.streams.weight[n].expand(steps, -1))
        positions += range(1, steps + 1)
        visible += [{j: i - j + 1 for j in range(max(i - n, 0) + 1)} | {(n + 1) * steps + i: 0} for i in range(steps)]
    states = run(model.decoder, torch.cat(vectors), positions, visible, memory).view(-1, steps, dim)
    return states[1:] if config.ngram else states


def obvious_log_probs(model, source, target):
    return (obvious_states(model, source, [START, *target[:-1]]) @ model.tokens.weight.T).log_softmax(2)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    "model",
    [{}, {"ngram": 0}, {"ngram": 3, "norm": "before", "activation": "gelu", "dim": 80}, {"ngram_loss": False}],
    ids=str,
)
def test_loss_gradients_and_perplexity_match_the_obvious_model(model, fused):
    task, network = tiny_network(**model)
    config, pairs, parameters = task.model, random_pairs([(3, 20), (18, 1), (1, 4)]), list(network.model.parameters())
    expected, count, token_losses = 0, 0, []
    for source, target in pairs:
        log_probs = obvious_log_probs(network.model, source, target)[: None if config.ngram_loss else 1]
        right = torch.eye(30)[target]
        wanted = 0.9 * right + (0.1 / 30 if config.ngram else 0.1 / 29 * (1 - right))
        expected, count = expected - (wanted * log_probs).sum(), count + len(log_probs) * len(target)
        token_losses += (-(log_probs[0] * right).sum(1)).tolist()
    with fused_kernels(fused):
        loss, targets = loss_of(task, network, rows_of(task, pairs))
    assert (loss.item(), targets) == (pytest.approx(expected.item(), rel=1e-5), count)
    ours, theirs = (torch.autograd.grad(each, parameters, materialize_grads=True) for each in (loss, expected))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)
    with torch.no_grad():
        observed = task.eval_step(network, rows_of(task, pairs))
    assert task.metrics(observed)["perplexity"] == pytest.approx(math.exp(np.mean(token_losses)), rel=1e-4)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.1), ("fp16", 0.03)])
def test_large_products_in_each_precision_match_plain_torch(precision, tolerance, monkeypatch):
    if precision == "fp32" and not uses_onednn():
        pytest.skip("oneDNN's products are not used here: they need AVX-512 and a torch that has them")
    onednn_linear = Mock(wraps=matmul.onednn_linear)
    monkeypatch.setattr(matmul, "onednn_linear", onednn_linear)
    pairs, results = random_pairs([(9, 11)] * 30, 700), []
    for fused in (True, False):
        task, network = tiny_network(700, precision if fused else "fp32", dim=64, feed_forward=96, init_range=0.05)
        with fused_kernels(fused):
            loss, _ = loss_of(task, network, rows_of(task, pairs))
            gradients = torch.autograd.grad(loss, list(network.model.parameters()))
        results.append((loss.item(), torch.cat([each.flatten() for each in gradients])))
    (loss, gradient), (plain_loss, plain_gradient) = results
    assert onednn_linear.called or precision != "fp32"
    assert loss == pytest.approx(plain_loss, rel=tolerance / 50)
    assert (gradient - plain_gradient).norm() < tolerance * plain_gradient.norm()


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("ngram", [0, 1, 3])
def test_no_stream_sees_its_own_target(ngram, fused):
    """Stream n at step i depends on just the targets before i - n."""
    task, network = tiny_network(ngram=ngram)
    ((source, target),) = random_pairs([(4, 7)])

    def states(target):
        rows = rows_of(task, [(source, target)])
        with torch.no_grad(), fused_kernels(fused):
            results = network.model(
                encoder_input(rows["source"], TO_DEVICE),
                forced_input(rows["source"], rows["decoder"], ngram, TO_DEVICE)[0],
            )
        return results[: max(ngram, 1) * 8].view(-1, 8, 24)

    for changed in range(8):
        moved = (states(target) != states([*target[:changed], 3, *target[changed + 1 :]])).any(2)
        assert moved.tolist() == [[changed < step - n for step in range(8)] for n in range(max(ngram, 1))]


def test_dropout_keeps_the_mean_and_attention_has_its_gradient():
    torch.manual_seed(0)
    factors = dropout_factors(torch.empty(400, 500), 0.2)
    assert factors.unique().tolist() == [0, 1.25] and factors.mean() == pytest.approx(1, abs=0.005)
    assert (factors != dropout_factors(factors, 0.2)).float().mean() == pytest.approx(2 * 0.2 * 0.8, abs=0.005)

    task, _ = tiny_network()
    rows = rows_of(task, random_pairs([(3, 20), (2, 5)]))
    pattern = forced_input(rows["source"], rows["decoder"], 2, TO_DEVICE)[0].layouts.own
    inputs = [torch.randn(81, width, requires_grad=True) for width in (24 + 64, 48)]
    weights, directions = torch.randn(81, 24), [torch.randn_like(each) for each in inputs]

    def cost(step, probability=0.4):
        torch.manual_seed(1)
        moved = [each + step * direction for each, direction in zip(inputs, directions, strict=True)]
        return (attend(*moved, pattern, 2, probability) * weights).sum()

    slope = sum((a * b).sum() for a, b in zip(torch.autograd.grad(cost(0), inputs), directions, strict=True))
    assert slope.item() == pytest.approx((cost(0.01) - cost(-0.01)).item() / 0.02, rel=0.01)
    assert cost(0) != cost(0, probability=0)


def uncached_extend(model, source):
    """Runs the whole decoder on each whole prefix, and offers every token."""
    hypotheses = [(row, []) for row in range(len(source))]

    def extend(parents, tokens):
        hypotheses[:] = [
            (hypotheses[at][0], [*hypotheses[at][1], token]) for at, token in zip(parents, tokens, strict=True)
        ]
        sources = [source[row : row + 1].values[:, TOKEN].tolist() for row, _ in hypotheses]
        states = [
            obvious_states(model, own, before)[0, -1] for own, (_, before) in zip(sources, hypotheses, strict=True)
        ]
        log_probs = (torch.stack(states) @ model.tokens.weight.T).log_softmax(1).numpy()
        log_probs[:, [PAD, START, MASK]] = -np.inf
        return log_probs, np.broadcast_to(np.arange(log_probs.shape[1]), log_probs.shape)

    return extend


@pytest.mark.parametrize(("ngram", "fused", "num_tokens"), [(2, True, 9), (0, True, 1000), (2, False, 9)])
def test_cached_and_uncached_decoding_agree(ngram, fused, num_tokens):
    task, network = tiny_network(num_tokens, ngram=ngram, beam_width=3, init_range=0.5)
    source = rows_of(task, random_pairs([(5, 1), (1, 1), (3, 1)], num_tokens))["source"]
    with torch.no_grad(), fused_kernels(fused):
        slow, cached = (
            uncached_extend(network.model, source),
            seq2seq_decoding.CachedDecoder(network.model, source, TO_DEVICE),
        )

        def both(parents, tokens):
            (log_probs, every), (best, proposed) = slow(parents, tokens), cached.extend(parents, tokens)
            np.testing.assert_allclose(best, -np.sort(-log_probs)[:, :3], atol=2e-4)
            np.testing.assert_allclose(best, np.take_along_axis(log_probs, proposed, 1), atol=2e-4)
            return log_probs, every

        assert seq2seq_decoding.generate(network.model, source, 6, TO_DEVICE) == beam_search(both, 3, 3, 1, 6)


@pytest.mark.parametrize("length_penalty", [0, 1, 4])
def test_a_wide_beam_equals_exhaustive_search(length_penalty):
    task, network = tiny_network(7, beam_width=256, length_penalty=length_penalty, decoder_layers=1, init_range=0.3)
    sources, words = [[5, END], [6, 5, 5, END], [3, 6, END]], [3, 5, 6]
    endings = [[*start, END] for length in range(4) for start in product(words, repeat=length)]
    candidates = endings + [list(each) for each in product(words, repeat=4)]
    rows = rows_of(task, list(product(sources, candidates)))
    with torch.no_grad():
        states = network.model(
            encoder_input(rows["source"], TO_DEVICE),
            (forced := forced_input(rows["source"], rows["decoder"], 1, TO_DEVICE))[0],
        )
        log_probs = (states @ network.model.tokens.weight.T).log_softmax(1).numpy()[np.arange(len(states)), forced[1]]
        firsts = take_rows(rows, np.arange(3) * len(candidates))["source"]
        results = seq2seq_decoding.generate(network.model, firsts, 4, TO_DEVICE)
    decoder = rows["decoder"]
    sums = np.bincount(decoder.row_numbers(), log_probs[: len(decoder.values)])
    best = (sums / ((5 + decoder.lengths) / 6) ** length_penalty).reshape(3, -1).argmax(1)
    assert results == [[token for token in candidates[at] if token != END] for at in best]


def test_stopping_early_saves_work_and_changes_no_result():
    def log_probs(sequence, prefix):
        logits = 2 * np.random.default_rng([sequence, *prefix]).normal(size=4) + [len(prefix) - 3, 0, 0, 0]
        return logits - np.log(np.exp(logits).sum())

    def to_the_end(sequence, width, penalty):
        beams = [(0.0, (START,))]
        for _ in range(8):
            grown = [(score, tokens) for score, tokens in beams if tokens[-1] == END]
            for score, tokens in (beam for beam in beams if beam[1][-1] != END):
                calls["to the end"] += 1
                grown += [(score + gain, (*tokens, END + at)) for at, gain in enumerate(log_probs(sequence, tokens))]
            beams = sorted(grown, reverse=True)[:width]
        best = max(beams, key=lambda beam: beam[0] / ((4 + len(beam[1])) / 6) ** penalty)[1]
        return [token for token in best if token > END]

    def extend(parents, tokens):
        hypotheses[:] = [
            (hypotheses[at][0], (*hypotheses[at][1], token)) for at, token in zip(parents, tokens.tolist(), strict=True)
        ]
        calls["early"] += len(hypotheses)
        return np.array([log_probs(*each) for each in hypotheses]), np.tile(END + np.arange(4), (len(hypotheses), 1))

    calls = {"early": 0, "to the end": 0}
    for width, penalty in product((1, 2, 5), (0, 1, 3)):
        hypotheses = [(sequence, ()) for sequence in range(40)]
        assert beam_search(extend, 40, width, penalty, 8) == [to_the_end(each, width, penalty) for each in range(40)]
    assert calls["early"] < calls["to the end"]
