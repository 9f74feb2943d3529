"""Leave-one-out, seen items, the details of clicks, and where item vectors are kept."""

import shutil
from functools import partial
from typing import Literal

import numpy as np
import onnxruntime
import pandas as pd
import pyarrow as pa
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import rayrec
from rayrec import plugins
from rayrec.checking.check import check_config
from rayrec.config.loading import load_config
from rayrec.data.preparation import run_here
from rayrec.data.ragged import Ragged
from rayrec.data.rows import slice_rows
from rayrec.distributed.process_group import ProcessGroup
from rayrec.errors import UserError
from rayrec.models.session import SessionModel, SessionModelConfig
from rayrec.storage import Location
from rayrec.tasks.catalogue.vocabulary import Vocabulary
from rayrec.tasks.session.batch import collate_clicks, later_targets
from rayrec.training.launch import run_without_folder
from rayrec.training.plan import Plan
from rayrec.training.preparation import prepare
from rayrec.training.step import TrainStep
from rayrec.training.verify import TrainBriefly, compare_with_reference
from tests.commands import cli, cli_json
from tests.helpers import ROOT, train, write
from tests.tasks.session.test_data import as_lists, encoded, examples, prepared
from tests.tasks.session.test_models import MODELS, SESSIONS

TYPES = ["view", "buy"]
DETAILS = {"features.time_gaps": True, "features.event_types": TYPES}
SMALL = {"model.dim": 16, "model.negatives": 20, "train.batch_size": 64, "run.tensorboard": False}


def write_log(path, users=400):
    """After a purchase a user moves on by 7 items, and else by 1. After a long pause, the step is 20 larger."""
    random, rows = np.random.default_rng(0), []
    for user in range(users):
        item, time, pause = random.integers(60), 1.6e9, 0
        for _ in range(random.integers(3, 8)):
            kind = random.integers(2)
            rows.append((user, item, int(time), TYPES[kind]))
            item = (item + 1 + 6 * kind + 20 * pause) % 60
            time += 10**5 if (pause := random.integers(2)) else 10
    log = pd.DataFrame(rows, columns=["user", "item", "time", "event"]).sample(frac=1, random_state=0)
    log.to_csv(path, index=False)
    return log.sort_values("time").groupby("user").agg(list)


def test_leave_one_out_trains_on_every_other_target_once(tmp_path):
    clicks = [("a", 1, 5), ("b", 1, 1), ("a", 2, 5), ("a", 3, 4), ("b", 9, 2), *(("c", n, 7) for n in range(6, 0, -1))]
    log = write(tmp_path / "log.csv", ["user_id,item,time", *(",".join(map(str, click)) for click in clicks)])
    settings = {"features.max_length": 2, "features.events.min_item_clicks": 1, "model.name": "sasrec"}
    plan = prepared(log, data__valid="leave-one-out", **settings)
    rows, ids = encoded(plan), plan.task.vocabulary.items.to_pylist()
    pairs = zip(rows["clicks"].values, rows["targets"].values, strict=True)
    assert sorted(ids[a] + ids[b] for a, b in pairs) == ["31", "32", "43", "54", "65"]
    assert rows["clicks"].lengths.max() == 2
    assert sorted(examples(plan, "valid")) == [(("1",), None), (("3", "1"), "2"), (("3", "2"), "1")]


@pytest.mark.parametrize(
    ("lines", "settings", "complaint"),
    [
        (["user,item", "1,1", "1,2"], {}, "leaves nothing to train on"),
        (["user,item", "1,1", "1,2"], {"features.time_gaps": True}, "no column of times"),
        (["user,item", "1,1", "1,2"], {"features.event_types": TYPES}, "Name it in features.events.type"),
        (["user,item,type", "1,1,buy", "1,2,cart"], {"features.event_types": TYPES}, "not among features.event_types"),
        (["user,item"], DETAILS | {"model.name": "srgnn"}, "srgnn reads no features.time"),
        (["user,item"], {"embeddings.dim": 8}, "set model.dim"),
    ],
)
def test_refusals(tmp_path, lines, settings, complaint):
    base = {"task": "session", "model.name": "sasrec", "features.events.min_item_clicks": 1}
    log = write(tmp_path / "log.csv", lines)
    with pytest.raises(UserError, match=complaint):
        train(base | settings, data={"train": log, "valid": "leave-one-out"}, run__dir=tmp_path / "run")


def test_clicks_cannot_leave_one_out():
    with pytest.raises(UserError, match="leave-one-out is for session models"):
        load_config({"data.valid": "leave-one-out"})


@pytest.mark.parametrize("negatives", [0, 11])
def test_training_does_not_rank_a_target_against_the_items_before_it(tmp_path, negatives):
    sessions = [[0, 1, 2, 1, 3], [4, 5], list(range(11, 5, -1))]
    data = write(tmp_path / "train.txt", [" ".join(map(str, each)) for each in sessions])
    model = {"name": "sasrec", "dim": 8, "negatives": negatives, "popular_negatives": 0}
    plan = prepared(data, model=model, features__exclude_seen=True)
    task, rows = plan.task, encoded(plan)
    network = TrainStep.fresh(plan.config, ProcessGroup(), task).network
    network.model.eval()
    items, targets = task.items.catalogue(network).vectors_of(np.arange(12)), rows["targets"].values
    logits = network.forward(collate_clicks(rows, np.arange(len(targets))), items[rows["clicks"].values]) @ items.T
    weights = np.ones((len(targets), 12))
    if negatives:
        weights *= np.isin(np.arange(12), np.random.default_rng((0, 0)).choice(12, 11, replace=False)) * 12 / 11
    prefixes = [clicks[: at + 1] for clicks in as_lists(rows["clicks"]) for at in range(len(clicks))]
    for row, (seen, target) in enumerate(zip(prefixes, targets, strict=True)):
        weights[row, seen], weights[row, target] = 0, 1
    expected = cross_entropy(logits + torch.tensor(weights).log(), torch.tensor(targets).long(), reduction="sum")
    assert task.loss(network, task.collate(rows, (0, 0))).item() == pytest.approx(expected.item(), rel=1e-4)


def test_looking_ahead_takes_later_targets_of_the_same_row_however_a_batch_is_divided():
    clicks = Ragged.of_lengths(np.full(2000, 10), np.arange(20_000, dtype=np.int32))
    rows = {"clicks": clicks, "targets": Ragged(clicks.offsets, clicks.values + 1)}
    targets = later_targets(rows, 0.4, (0, 5))
    skipped = (targets - clicks.values - 1).reshape(-1, 10)
    assert (skipped >= 0).all() and (skipped + np.arange(10) <= 9).all()
    assert np.bincount(skipped[:, :3].ravel())[:4] / 6000 == pytest.approx([0.6, 0.2, 0.1, 0.05], abs=0.02)
    assert (later_targets(slice_rows(rows, 700, 2000), 0.4, (0, 5)) == targets[7000:]).all()
    assert (later_targets(rows, 0.4, (0, 6)) != targets).any()


@pytest.mark.parametrize("name", ["sasrec", "hstu"])
def test_gaps_and_types_reach_training_evaluation_scoring_and_export(tmp_path, name):
    log, run = tmp_path / "log.csv", tmp_path / "run"
    users = write_log(log)
    model = {"name": name, "layers": 1, "dropout": 0, "layer_dropout": 0, "dim": 48, "negatives": 0}
    settings = {"task": "session", "data": {"train": log, "valid": "leave-one-out"}, "optimizer.lr": 0.02} | SMALL
    settings |= {"features": {"k": [1, 5], "exclude_seen": True, "evaluate_on": "last", "max_length": 4}} | DETAILS
    metrics = train(settings, model=model, train__epochs=12, eval__each_epoch=False, run__dir=run)["metrics"]
    assert metrics["hr@1"] > 0.7  # without either detail, half is the most
    assert cli_json("eval", run, log)["metrics"] == pytest.approx(metrics)

    before = users.map(lambda values: values[:-1])
    rows = {"items": list(before["item"]), "times": list(before["time"]), "types": list(before["event"])}
    loaded = rayrec.load(run)
    found = loaded.predict(rows, top_k=60).to_pydict()
    for seen, items, scores in zip(rows["items"], found["items"], found["scores"], strict=True):
        assert sorted(items) == sorted(set(range(60)) - set(seen)) and sum(scores) == pytest.approx(1, abs=1e-4)
    hits = [items[-1] in offered[:5] for items, offered in zip(users["item"], found["items"], strict=True)]
    assert np.mean(hits) == pytest.approx(metrics["hr@5"])
    assert len({item for items in found["items"] for item in items[:1]}) / 60 == metrics["coverage@1"]
    with pytest.raises(UserError, match="column times: it has 1 values for 2 items"):
        loaded.predict({"items": [[1, 2]], "times": [[5]], "types": [None]})

    cli("export", run, "-o", tmp_path / "model.onnx", "--top-k", "58")
    items, _ = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, loaded.onnx_inputs(rows))
    assert loaded.task.vocabulary.original_ids(items[:, 0]).to_pylist() == [each[0] for each in found["items"]]


@pytest.mark.parametrize("name", ["amazon-sequential", "movielens-sequential"])
def test_a_shipped_config_needs_only_a_log_and_is_the_same_run_on_three_ranks(ranks, tmp_path, name):
    write_log(tmp_path / "log.csv", users=100)
    settings = {"extends": name, "data.train": tmp_path / "log.csv", "train.max_steps": 4} | SMALL
    settings |= {"model.dropout": 0, "model.layer_dropout": 0, "eval.batch_size": 49}  # leaves one rank without rows
    one, three = train(settings, run__dir=tmp_path / "a"), ranks.train(3, settings, run__dir=tmp_path / "b")
    assert (three["digest"], three["loss"]) == (one["digest"], pytest.approx(one["loss"], rel=1e-4))
    assert three["metrics"] == pytest.approx(one["metrics"], abs=0.011)
    assert cli_json("eval", tmp_path / "b", tmp_path / "log.csv")["metrics"] == pytest.approx(three["metrics"])
    plan = prepare(Plan.of(load_config(settings, DETAILS)), run_here, Location.of(tmp_path / "verify"))
    checks = compare_with_reference(plan, 5, run_without_folder(TrainBriefly(5), plan, ranks.executor(2)))
    assert [check for check in checks if not check.passed] == []


def test_item_features_place_an_item_that_was_never_followed_by_another(ranks, tmp_path):
    """A user stays within a brand. The last item of each brand ends its only session, so it never has a target."""
    random, log, run = np.random.default_rng(0), tmp_path / "log.csv", tmp_path / "run"
    sessions = [10 * (user % 20) + random.choice(9, 4, replace=False) for user in range(600)]
    sessions += [[10 * brand, 10 * ((brand + 7) % 20) + 9] for brand in range(20)]
    write(log, ["user,item,time", *(f"{user},{item},0" for user, items in enumerate(sessions) for item in items)])

    def write_items(path, shift):
        brands = [(item // 10 + shift * (item % 10 == 9)) % 20 for item in range(200)]
        return write(path, ["id,brand,tags", *(f"{n},b {b},{'x|y' * (n % 2)}" for n, b in enumerate(brands) if n != 3)])

    joins = {"item": {"path": write_items(tmp_path / "items.csv", 0), "key": "item", "side_key": "id"}}
    settings = {"task": "session", "data": {"train": log, "joins": joins}, "optimizer.lr": 0.02} | SMALL
    settings |= {"features": {"item_features": ["brand", "tags"], "events.min_item_clicks": 1}, "train.epochs": 3}
    train(settings, run__dir=run)

    def brands_offered(**options):
        found = rayrec.load(run, **options).predict({"items": [[10 * brand + 9] for brand in range(20)]}, top_k=5)
        return np.array(found["items"].to_pylist()) // 10

    (tmp_path / "items.csv").rename(tmp_path / "gone.csv")
    assert (brands_offered() == np.arange(20)[:, None]).mean() > 0.6
    moved = [f"data.joins.item.path={write_items(tmp_path / 'moved.csv', 1)}"]
    assert (brands_offered(overrides=moved) == np.arange(1, 21)[:, None] % 20).mean() > 0.4
    (tmp_path / "gone.csv").rename(tmp_path / "items.csv")

    plan = prepare(Plan.of(load_config(settings, {"train.batch_size": 1})), run_here, Location.of(tmp_path / "verify"))
    checks = list(compare_with_reference(plan, 3, run_without_folder(TrainBriefly(3), plan, ranks.executor(2))))
    assert "tables.attributes" in {check.name for check in checks} and all(check.passed for check in checks)
    assert "199 rows" in str(vars(check_config(load_config(settings))))
    for wrong, complaint in {
        "features.item_features=colour": "no table in data.joins has a column colour",
        "features.item_features=[]": "Name those columns",
        "data.joins.item.key=user": "joins only by item",
        "data.joins.item.where=id>500": "none of training's items|no rows|no row",
    }.items():
        with pytest.raises(UserError, match=complaint):
            rayrec.train(settings, [wrong, f"run.dir={tmp_path}/wrong"], local=True)


def rows_of_a_step(num_items, group):
    """How many rows of the table this rank holds, and how many of them one step changes."""
    config = load_config({"task": "session", "model": {"name": "sasrec", "dim": 4}})
    ids = pa.array(np.arange(num_items)).cast(pa.string())
    state = Vocabulary(ids, np.ones(num_items, np.int64), True).to_arrays()
    train_step = TrainStep.fresh(config, group, config.build_task(state))
    weights = train_step.network.tables.collections["items"].shard.store.weights
    before = weights.clone()
    train_step.step(train_step.task.inputs.encoder().encode(pa.table({"items": [[1, 2, 3]]}))[0], 0)
    assert train_step.dense.message.numel() < 2000
    return len(weights), int((weights != before).any(1).sum())


def test_two_ranks_each_hold_half_of_a_large_catalogue_and_update_little_of_it(ranks):
    held, changed = zip(*ranks.run(2, partial(rows_of_a_step, 200_000)), strict=True)
    assert held == (100_000, 100_000) and 2000 < sum(changed) <= 4096 + 3


@pytest.mark.parametrize("stored", ["format-1/causal", "format-2/causal", "format-2/srgnn"])
def test_a_warm_start_moves_dense_item_vectors_into_the_table(ranks, tmp_path, stored):
    source = shutil.copytree(ROOT / "tests" / "stored" / stored, tmp_path / "old")
    old = rayrec.load(source).config
    model = {key: value for key, value in old.as_dict()["model"].items() if key != "item_storage"}
    settings = {"task": "session", "model": model, "features": old.as_dict()["features"], "run.tensorboard": False}
    settings |= {"data.train": "synthetic:60", "train": {"init_from": source, "init_optimizers": True, "max_steps": 5}}
    settings |= {"optimizer": {"lr": 0.01, "eps": 1e-12}, "train.batch_size": 8}
    ranks.train(2, settings, run__dir=tmp_path / "table")
    train(settings, model__item_storage="dense", run__dir=tmp_path / "dense")
    count = len(rayrec.load(source).task.vocabulary)
    table = rayrec.load(tmp_path / "table").network.tables.collections["items"].read(np.arange(count))
    dense = rayrec.load(tmp_path / "dense").network.model.items.weight.detach()[:count]
    # The rows of new items start otherwise, so the two runs are close but not equal.
    assert (
        np.median(abs(table - dense.numpy()))
        < 0.2 * (dense - rayrec.load(source).network.model.items.weight).abs().median()
    )


def test_the_table_of_a_small_catalogue_trains_as_dense_weights_do(tmp_path):
    settings = SESSIONS | {"model": MODELS["causal, sampled"], "optimizer.eps": 1e-30, "optimizer.weight_decay": 1e-4}
    train(settings, model__item_storage="dense", train__max_steps=1, run__dir=tmp_path / "start")
    settings |= {"train.init_from": tmp_path / "start", "train.max_steps": 20}
    table, dense = (train(settings, model__item_storage=each, run__dir=tmp_path / each) for each in ("table", "dense"))
    assert table["loss"] == pytest.approx(dense["loss"], rel=1e-4)
    assert table["metrics"] == pytest.approx(dense["metrics"], abs=0.005)
    with pytest.raises(UserError, match=r"items\.weight"):
        train(settings, model__item_storage="dense", train__init_from=tmp_path / "table", run__dir=tmp_path / "back")


class LastItem(SessionModel):
    def __init__(self, num_items, dim):
        super().__init__()
        self.inputs, self.outputs = nn.Embedding(num_items, dim), nn.Embedding(num_items, dim)

    def forward(self, clicks):
        return self.inputs(clicks.items[clicks.wanted])

    def forward_padded(self, items, ages):
        return (self.inputs(items) * (ages == 0)[:, :, None]).sum(1)

    def item_vectors(self, items=None):
        return self.outputs.weight if items is None else self.outputs(items)


def test_a_plug_in_that_holds_its_own_item_vectors(tmp_path):
    @plugins.model
    class LastItemConfig(SessionModelConfig):
        name: Literal["last_item"] = "last_item"

        def build(self, num_items, max_length):
            return LastItem(num_items, self.dim)

    data = write(tmp_path / "train.txt", [" ".join(str((n + at) % 50) for at in range(2 + n % 3)) for n in range(2000)])
    settings = SESSIONS | SMALL | {"data": {"train": data, "valid": data}, "data.overlap": "allow", "optimizer.lr": 0.1}
    result = train(settings, model__name="last_item", train__accumulate=2, run__dir=tmp_path / "run")
    assert result["metrics"]["mrr@20"] > 0.9
    assert rayrec.load(tmp_path / "run").predict({"items": [[3, 7]]})["items"][0][0].as_py() == 8
    cli("export", tmp_path / "run", "-o", tmp_path / "model.onnx")
