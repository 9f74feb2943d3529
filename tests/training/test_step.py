"""Schedules, accumulation and loss scaling."""

import math
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from rayrec.config.loading import load_config
from rayrec.distributed.process_group import ProcessGroup
from rayrec.errors import Diverged, UserError
from rayrec.optim.loss_scale import LossScale, LossScaleConfig
from rayrec.optim.schedule import ScheduleConfig
from rayrec.training.launch import run_without_folder
from rayrec.training.plan import Plan
from rayrec.training.step import TrainStep
from tests.helpers import SMALL, scores, table, train, weight_bytes


def test_inverse_square_root():
    rate = ScheduleConfig(decay="inverse_sqrt", warmup_steps=100, decay_start=200, floor=0.1).lr_scale
    assert [rate(step) for step in (50, 100, 199, 400, 10**6)] == [0.5, 1, 1, 0.5, 0.1]
    assert [ScheduleConfig(decay="inverse_sqrt").lr_scale(step) for step in (0, 1, 4)] == [1, 1, 0.5]


def test_a_polynomial_that_cycles():
    rate = ScheduleConfig(warmup_steps=10, decay_steps=100, power=2, floor=0.1, cycle=True).lr_scale
    for since in (0, 50, 100, 101, 250):
        period = 100 * max(1, math.ceil(since / 100))
        assert rate(10 + since) == pytest.approx(0.9 * (1 - since / period) ** 2 + 0.1)


def test_accumulated_parts_equal_the_whole_batch():
    def gradient(parts):
        model = {"name": "srgnn", "dim": 8, "item_storage": "dense"}
        config = load_config({"task": "session", "model": model, "train.accumulate": parts})
        items = {"offsets": np.arange(6, dtype=np.int32), "text": np.frombuffer(b"abcde", np.uint8)}
        task = config.build_task(items | {"clicks": np.ones(5, np.int64), "as_integers": np.array([False])})
        rows = task.inputs.encoder().encode(pa.table({"items": [list("abc"), list("edcba"), list("ba")]}))[0]
        train_step = TrainStep.fresh(config, ProcessGroup(), task)
        assert train_step.step(rows, 0)().targets == 7
        return train_step.dense.message.numpy()

    for parts in (2, 3, 50):
        np.testing.assert_allclose(gradient(parts), gradient(1), rtol=1e-4, atol=1e-9)


@pytest.mark.parametrize("wrong", [{"train.accumulate": 2}, {"embeddings.optimizer.name": "lamb"}])
def test_what_tables_cannot_do_is_refused(wrong):
    with pytest.raises(UserError, match=next(iter(wrong))):
        load_config(SMALL, wrong)


def test_the_scale_follows_the_overflows():
    def values(config):
        scale = LossScale(value=4)
        return [scale.record(bool(overflowed), config) or scale.value for overflowed in (0, 1, 0, 0, 0, 1, 1, 1)]

    assert values(LossScaleConfig(window=2)) == [4, 2, 2, 4, 4, 2, 1, 1]
    assert values(LossScaleConfig(window=2, dynamic=False)) == [4] * 8


def overflow_on_rank_one(plan, group, loader, link):
    train_step, rows = TrainStep.fresh(plan.config, group), plan.task.inputs.encoder().encode(table(32))[0]
    arrays = [*train_step.network.model.parameters(), train_step.network.tables.collections["ids"].shard.store.weights]
    changed = []
    for step, label in enumerate([1e6 if group.rank else 1, 1]):
        before = [array.detach().clone() for array in arrays]
        train_step.step(rows | {"label": rows["label"] * np.float32(label)}, step)
        changed.append(any(not old.equal(new) for old, new in zip(before, arrays, strict=True)))
    return group.all_gather((changed, train_step.loss_scale.value))


def test_an_overflow_on_one_rank_skips_the_step_on_all(ranks, settings):
    plan = Plan.of(load_config(settings, {"train": {"precision": "fp16", "loss_scale.initial": 1024}}))
    assert run_without_folder(overflow_on_rank_one, plan, ranks.executor(2)) == [([False, True], 512)] * 2


def test_fp16_finds_its_scale_and_resumes_with_it(settings, tmp_path):
    half = settings | {"train.precision": "fp16", "train.loss_scale": {"initial": 2**28, "window": 5}}
    whole = train(half, train__max_steps=40, eval__keep="last")
    assert 5 < whole["skipped_steps"] < 20 and whole["metrics"]["auc"] > 0.6
    for steps in (17, 40):
        train(half, train__max_steps=steps, eval__keep="last", run__dir=tmp_path / "broken")
    assert weight_bytes(tmp_path / "broken" / "model") == weight_bytes(Path(settings["run.dir"], "model"))


def test_a_scale_changes_only_rounding(settings, tmp_path):
    plain = settings | {"optimizer": {"name": "sgd", "lr": 0.1}, "embeddings.optimizer.name": "sgd"}
    train(plain, train__precision="fp16", train__loss_scale={"initial": 256, "dynamic": False})
    train(plain, run__dir=tmp_path / "full")
    np.testing.assert_allclose(scores(settings["run.dir"]), scores(tmp_path / "full"), atol=0.01)


def test_a_fixed_scale_that_always_overflows_ends_the_run(settings):
    with pytest.raises(Diverged, match="train.loss_scale"):
        train(settings, train={"precision": "fp16", "max_steps": 60, "loss_scale": {"initial": 2**40, "dynamic": 0}})
