import csv
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.nn.functional import cross_entropy

import rayrec
from rayrec.cli import main
from rayrec.config.loading import load_config
from rayrec.data.preparation import run_here
from rayrec.data.ragged import Ragged
from rayrec.distributed.process_group import ProcessGroup
from rayrec.ops import softmax
from rayrec.ops.backend import fused_kernels
from rayrec.optim.schedule import ScheduleConfig
from rayrec.runtime.network import build_network
from rayrec.storage import Location
from rayrec.tasks.catalogue.search import Catalogue
from rayrec.tasks.session.batch import collate_clicks
from rayrec.training.launch import run_without_folder
from rayrec.training.plan import Plan
from rayrec.training.preparation import prepare
from rayrec.training.verify import TrainBriefly, compare_with_reference
from tests.helpers import train, weight_bytes, write
from tests.ops.test_kernels import assert_same_values_and_gradients
from tests.tasks.session.test_data import prepared

SESSIONS = {
    "task": "session",
    "data": {"train": "synthetic:4000", "valid": "synthetic:300:1", "block_mb": 0.3},
    "optimizer.lr": 0.01,
    "train.batch_size": 128,
    "run.tensorboard": False,
}
MODELS = {
    "srgnn": {"name": "srgnn", "dim": 16, "steps": 2},
    "srgnn, sampled": {"name": "srgnn", "dim": 16, "negatives": 200},
    "causal": {"name": "causal_attention", "dim": 16},
    "causal, sampled": {"name": "causal_attention", "dim": 16, "negatives": 200},
    "sasrec, sparse": {"name": "sasrec", "dim": 16, "negatives": 200, "item_optimizer": {"name": "adam", "lr": 0.02}},
    "hstu": {"name": "hstu", "dim": 16, "layers": 1},
}


@pytest.mark.parametrize("name", MODELS)
def test_every_model_beats_popularity_and_its_metrics_match_its_recommendations(tmp_path, name):
    sessions = [[1 + 25 * topic + (start + at) % 25 for at in range(4)] for topic in range(8) for start in range(25)]
    valid = write(tmp_path / "valid.txt", [" ".join(map(str, each)) for each in sessions])
    # One thread, since in hundreds of small steps two would mostly wait for a core that other tests are using.
    settings = SESSIONS | {"model": MODELS[name], "train.epochs": 4, "cluster.threads": 1}
    metrics = train(settings, data__valid=valid, run__dir=tmp_path / "run")["metrics"]
    assert metrics["hr@20"] > 2 * metrics["popular_hr@20"] > 0
    pairs = [(each[:at], each[at]) for each in sessions for at in range(1, 4)]
    offered = rayrec.load(tmp_path / "run").predict({"items": [clicks for clicks, _ in pairs]})["items"].to_pylist()
    ranks = np.array(
        [items.index(target) + 1 for items, (_, target) in zip(offered, pairs, strict=True) if target in items]
    )
    expected = [len(ranks), (1 / ranks).sum(), (1 / np.log2(ranks + 1)).sum()]
    assert [metrics[f"{each}@20"] * len(pairs) for each in ("hr", "mrr", "ndcg")] == pytest.approx(expected, abs=1)


@pytest.mark.parametrize("name", MODELS)
def test_two_ranks_with_unequal_targets_equal_torch_optim(ranks, tmp_path, name):
    config = load_config(SESSIONS, {"model": MODELS[name], "train.batch_size": 5, "optimizer.weight_decay": 1e-3})
    plan = prepare(Plan.of(config), run_here, Location.of(tmp_path))
    checks = compare_with_reference(plan, 3, run_without_folder(TrainBriefly(3), plan, ranks.executor(2)))
    assert [check for check in checks if not check.passed] == []


def test_a_rank_without_rows_and_a_resumed_run(ranks, tmp_path):
    settings = SESSIONS | {"model": MODELS["sasrec, sparse"], "schedule.decay_epochs": 1, "eval.keep": "last"}
    for folder, steps in (("a", 7), ("a", 20), ("b", 20)):
        train(settings, run__dir=tmp_path / folder, train__max_steps=steps)
    assert weight_bytes(tmp_path / "a" / "model") == weight_bytes(tmp_path / "b" / "model")
    for name in ("srgnn", "causal, sampled", "sasrec, sparse"):
        config = load_config(SESSIONS, {"model": MODELS[name], "train.batch_size": 1})
        plan = prepare(Plan.of(config), run_here, Location.of(tmp_path))
        assert run_without_folder(TrainBriefly(2), plan, ranks.executor(2))["weights"]


def session_vectors(tmp_path, model, sessions):
    plan = prepared(write(tmp_path / "train.txt", ["0 1 2 3 4 5"]), model=model)
    network = build_network(plan.config, plan.task, ProcessGroup())
    for weight in network.model.eval().parameters():
        torch.nn.init.normal_(weight, std=0.3)
    rows = plan.task.inputs.encoder("predict").encode(pa.table({"items": sessions}))[0]
    items = torch.randn(6, model["dim"]) / 3
    return (
        network.model,
        items,
        lambda wanted=None: network.forward(collate_clicks(rows, wanted), items[rows["clicks"].values]),
    )


def test_srgnn_equals_the_papers_matrices(tmp_path):
    sessions = [[0, 1, 2, 1, 3], [4], [2, 2, 5, 2, 5, 0, 2], [3, 1]]
    model, items, vectors = session_vectors(tmp_path, MODELS["srgnn"], sessions)
    for session, found in zip(sessions, vectors(), strict=True):
        nodes = sorted(set(session))
        places, edges = [nodes.index(item) for item in session], torch.zeros(len(nodes), len(nodes))
        edges[places[:-1], places[1:]] = 1
        a_out, a_in = (matrix / matrix.sum(1, keepdim=True).clamp(min=1) for matrix in (edges, edges.T))
        h = items[nodes]
        for _ in range(2):
            sent_in, sent_out = model.messages(h).chunk(2, 1)
            a_z, a_r, a_c = model.gates_from_messages(torch.cat([a_in @ sent_in, a_out @ sent_out], 1)).chunk(3, 1)
            h_z, h_r = model.gates_from_state(h).chunk(2, 1)
            z, r = (a_z + h_z).sigmoid(), (a_r + h_r).sigmoid()
            h = (1 - z) * h + z * (a_c + model.candidate_from_state(r * h)).tanh()
        s = h[places]
        whole = (model.attention((model.attend_click(s) + model.attend_last(s[-1])).sigmoid()) * s).sum(0)
        torch.testing.assert_close(found, model.output(torch.cat([whole, s[-1]])))


@pytest.mark.parametrize("name", ["causal", "sasrec, sparse", "hstu"])
def test_a_causal_model_sees_neither_the_future_nor_other_sessions(tmp_path, name):
    *_, vectors = session_vectors(tmp_path, MODELS[name], [[0, 1, 2], [0], [0, 1], [5, 4]])
    torch.testing.assert_close(vectors(np.arange(3)), vectors()[[1, 2, 0]])


@pytest.mark.parametrize("name", ["sasrec, sparse", "hstu"])
def test_the_attention_kernels_equal_torch(tmp_path, name):
    model, _, vectors = session_vectors(tmp_path, MODELS[name], [[0, 1, 2, 5, 3] * 8, [0], [5, 4]])
    results = []
    for fused in (True, False):
        with fused_kernels(fused):
            found = vectors(np.arange(43))
            results.append([found, *torch.autograd.grad(found.sin().sum(), list(model.parameters()))])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


def target_ranks(sessions, items, targets):
    catalogue = Catalogue(len(items), lambda numbers: items[numbers], ProcessGroup())
    return catalogue.search(sessions, targets=Ragged(np.arange(len(targets) + 1), targets.numpy())).ranks.values


@pytest.mark.parametrize("fused", [True, False])
def test_losses_and_ranks_equal_the_plain_ones(monkeypatch, fused):
    monkeypatch.setattr(softmax, "_CACHED_LOGITS", 2**16)
    torch.manual_seed(0)
    sessions, items, targets = torch.randn(300, 24), torch.randn(700, 24) / 3, torch.randint(700, (300,))
    accidental_hits = torch.where(targets < 500, targets, -1)

    def sampled(sessions, items):
        logits = (sessions @ items[:500].T + np.log(700 / 500)).masked_fill(
            targets[:, None] == torch.arange(500), -torch.inf
        )
        own = (sessions * items[targets]).sum(1, keepdim=True)
        return -torch.cat([own, logits], 1).log_softmax(1)[:, 0].sum()

    with fused_kernels(fused):
        ranks = target_ranks(sessions.round(), items.round(), targets)  # whole numbers, so many ties
        logits = sessions.round() @ items.round().T
        assert ranks.tolist() == (logits >= logits.gather(1, targets[:, None])).sum(1).tolist()
        assert set(target_ranks(sessions * torch.nan, items, targets)) == {700}
        assert_same_values_and_gradients(
            lambda *both: softmax.full_softmax_loss(*both, targets),
            lambda sessions, items: cross_entropy(sessions @ items.T, targets, reduction="sum"),
            sessions,
            items,
        )
        assert_same_values_and_gradients(
            lambda sessions, items: softmax.sampled_softmax_loss(
                sessions, items[targets], items[:500], accidental_hits, 700
            ),
            sampled,
            sessions,
            items,
        )


def test_a_million_items_are_ranked_in_bounded_blocks(monkeypatch):
    """Item i is the vector [1.00002 ** i], so state [1] ranks the items from the last and [-1] from the first."""
    num_items, block_sizes, multiply = 10**6, [], softmax.times_transposed

    def recording(states, items):
        block_sizes.append(len(states) * len(items))
        return multiply(states, items)

    monkeypatch.setattr(softmax, "times_transposed", recording)
    items = (1.00002 ** torch.arange(num_items, dtype=torch.float64)).float()[:, None]
    targets = torch.randint(num_items, (70,), generator=torch.Generator().manual_seed(0))
    signs = torch.tensor([1.0, -1.0]).repeat(35)
    ranks = target_ranks(signs[:, None], items, targets)
    assert ranks.tolist() == torch.where(signs > 0, num_items - targets, targets + 1).tolist()
    assert sum(block_sizes) == 70 * num_items > 2**26 >= max(block_sizes)


def test_step_and_exponential_decay_equal_torchs():
    for decay, reference in (
        ("step", lambda each: torch.optim.lr_scheduler.StepLR(each, 3, 0.5)),
        ("exponential", lambda each: torch.optim.lr_scheduler.ExponentialLR(each, 0.5 ** (1 / 3))),
    ):
        optimizer = torch.optim.SGD([torch.zeros(1)], 1)
        scheduler = reference(optimizer)
        for at in range(8):
            by_steps, by_epochs = (
                ScheduleConfig(decay=decay, factor=0.5, **{unit: 3}) for unit in ("decay_steps", "decay_epochs")
            )
            assert by_steps.lr_scale(at) == by_epochs.lr_scale(999, at) == pytest.approx(scheduler.get_last_lr()[0])
            optimizer.step()
            scheduler.step()


def test_recommendations_for_odd_sessions(tmp_path):
    data = write(tmp_path / "train.txt", ["a b c", "c b", "c d"])
    model = rayrec.load(train(SESSIONS, data__train=data, data__valid=None, run__dir=tmp_path / "run")["run_dir"])
    sessions = [[], None, ["new"], ["a"], ["a", "new"], ["d", *"ab" * 5000]]
    found = model.predict({"items": sessions}, top_k=9).to_pylist()
    assert found[0] == found[1] == found[2]
    assert (found[0]["items"], found[0]["scores"]) == (
        ["c", "b", "a", "d"],
        pytest.approx([3 / 7, 2 / 7, 1 / 7, 1 / 7]),
    )
    assert (found[3]["items"], sum(found[3]["scores"])) == (found[4]["items"], pytest.approx(1))
    unseen = model.predict({"items": sessions}, top_k=3, exclude_seen=True)["items"].to_pylist()
    assert (sorted(unseen[3]), unseen[5]) == (["b", "c", "d"], ["c"])


def cli(*arguments):
    with pytest.raises(SystemExit, match="0"):
        main(list(map(str, arguments)))


def test_one_output_row_for_each_line(tmp_path, capsys):
    run = train(SESSIONS, run__dir=tmp_path / "run", train__max_steps=2, model=MODELS["srgnn"])["run_dir"]
    cli("predict", run, write(tmp_path / "new.txt", ["1 2", "", "3"]), "-o", tmp_path / "out.csv", "--top-k", "2")
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    expected = rayrec.load(run).predict({"items": [[1, 2], [], [3]]}, top_k=2)["items"].to_pylist()
    assert [json.loads(row["items"]) for row in rows] == expected
    capsys.readouterr()
    cli("eval", run, "synthetic:300:1", "--json")
    assert json.loads(capsys.readouterr().out)["metrics"] == json.loads(Path(run, "result.json").read_text())["metrics"]


def test_from_the_raw_diginetica_log_to_recommendations(criteo, tmp_path):
    log = criteo.parent / "diginetica" / "sample_train-item-views.csv"
    cli("train", "diginetica-fast", f"data.train={log}", f"run.dir={tmp_path}/run", "--local")
    cli("predict", tmp_path / "run", log, "-o", tmp_path / "out.parquet", "--top-k", "5")
    clicks, out = (
        list(csv.DictReader(log.read_text().splitlines(), delimiter=";")),
        pq.read_table(tmp_path / "out.parquet"),
    )
    assert out["session"].to_pylist() == list(dict.fromkeys(click["session_id"] for click in clicks))
    assert {item for items in out["items"].to_pylist() for item in items} <= {int(click["item_id"]) for click in clicks}
