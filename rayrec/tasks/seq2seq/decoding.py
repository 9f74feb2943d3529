"""Generating with a Transformer: beam search, a step at a time, with the keys and values of earlier steps cached."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from rayrec.data.ragged import Ragged
from rayrec.models.seq2seq.beam_search import beam_search
from rayrec.models.seq2seq.packing import ToDevice, encoder_input, next_input
from rayrec.models.seq2seq.tokens import MASK, PAD, START
from rayrec.models.seq2seq.transformer import Transformer
from rayrec.ops.matmul import to_autocast_dtype
from rayrec.ops.softmax import score_blocks

_NEVER_GENERATED = [PAD, START, MASK]
_CPU_TOKENS = 2**12  # that are scored together
_GPU_TOKENS = 2**15
_USUAL_CACHE_PER_TOKEN = 2**12


def in_parts(lengths: np.ndarray, device: torch.device, cost: int = 1) -> Iterator[np.ndarray]:
    """Row numbers by length, in parts whose memory does not depend on the size of the batch."""
    order = np.argsort(lengths, kind="stable")
    max_tokens = (_CPU_TOKENS if device.type == "cpu" else _GPU_TOKENS) // cost
    while len(order):
        shortest = lengths[order[:max_tokens]]
        padded_tokens = shortest * np.arange(1, len(shortest) + 1)  # of a part that ends at each row
        count = max(1, np.count_nonzero(padded_tokens <= max_tokens))
        yield order[:count]
        order = order[count:]


def generate(model: Transformer, source: Ragged, max_length: int, to_device: ToDevice) -> list[list[int]]:
    """The tokens that beam search finds for each source."""
    config = model.config
    generated: list[list[int]] = [[]] * len(source)
    sizes = np.maximum(source.lengths, max_length // 8)  # a short source may still get a long answer
    cache_per_token = config.beam_width * config.decoder_layers * config.dim
    for rows in in_parts(sizes, model.tokens.weight.device, -(-cache_per_token // _USUAL_CACHE_PER_TOKEN)):
        decoder = CachedDecoder(model, source.take(rows), to_device)
        best = beam_search(decoder.extend, len(rows), config.beam_width, config.length_penalty, max_length)
        for row, tokens in zip(rows, best, strict=True):
            generated[row] = tokens
    return generated


class CachedDecoder:
    """A decoder that extends hypotheses by one token, keeping each layer's keys and values of their earlier tokens."""

    def __init__(self, model: Transformer, source: Ragged, to_device: ToDevice) -> None:
        self.model = model
        self.source = source
        self.to_device = to_device
        self.memories = model.encode(encoder_input(source, to_device))
        self.vectors = to_autocast_dtype(model.tokens.weight)
        self.streams = model.config.decoding_streams
        self.owners = np.arange(len(source))  # the source of each hypothesis
        self.step = 0
        self.caches = [memory.new_zeros((len(source), memory.shape[1])) for memory in self.memories]
        self.stride = 1  # rows of a cache for each hypothesis

    def extend(self, parents: np.ndarray, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The likeliest next tokens of each hypothesis, after their log-probabilities. See `beam_search.Extend`."""
        blocks = []
        for _, logits in score_blocks(to_autocast_dtype(self.states(parents, tokens)), self.vectors):
            log_probabilities = logits.log_softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32))
            log_probabilities[:, _NEVER_GENERATED] = -torch.inf
            blocks.append(_top(log_probabilities, min(self.model.config.beam_width, len(self.vectors))))
        gains, proposed = (torch.cat(parts)[: len(tokens)].cpu().numpy() for parts in zip(*blocks, strict=True))
        return gains, proposed

    def states(self, parents: np.ndarray, tokens: np.ndarray) -> torch.Tensor:
        """The decoder's state after `tokens`: a row for each hypothesis, and then rows of padding."""
        self.owners = self.owners[parents]
        stride = self.step + 1 + self.streams
        inherited = self.to_device(
            (parents[:, None] * self.stride + np.minimum(np.arange(stride), self.stride - 1)).ravel()
        )

        def recall(layer: int, new: torch.Tensor) -> torch.Tensor:
            self.caches[layer] = cache = self.caches[layer].index_select(0, inherited)
            new = new[: len(tokens) * (1 + self.streams)].unflatten(0, (len(tokens), -1))
            cache.unflatten(0, (len(tokens), stride))[:, self.step :] = new
            return cache

        target = next_input(self.source, self.owners, tokens, self.step, self.streams, self.to_device)
        states = self.model.decode(target, self.memories, [partial(recall, layer) for layer in range(len(self.caches))])
        self.step += 1
        self.stride = stride
        return states


def _top(values: torch.Tensor, k: int, run: int = 64) -> tuple[torch.Tensor, torch.Tensor]:
    """`topk`, but several times quicker on a CPU: the best k lie in the k runs of columns with the highest maxima."""
    whole = values.shape[1] // run * run
    if whole < 4 * k * run or not values.is_cpu:
        return values.topk(k)
    runs = values[:, :whole].unflatten(1, (-1, run)).amax(2).topk(k).indices
    rest = torch.arange(whole, values.shape[1]).expand(len(values), -1)
    columns = torch.cat([(runs[:, :, None] * run + torch.arange(run)).flatten(1), rest], 1)
    best, places = values.gather(1, columns).topk(k)
    return best, columns.gather(1, places)
