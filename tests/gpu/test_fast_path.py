"""A GPU's fast path on the simulated device: that it trains as the plain path does, and that its proof finds faults."""

import warnings
from contextlib import ExitStack, closing
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from rayrec import plugins
from rayrec.config.loading import load_config
from rayrec.data.rows import slice_rows
from rayrec.distributed.device_copies import PackedArrays
from rayrec.distributed.process_group import ProcessGroup
from rayrec.ops import triton_launch
from rayrec.tasks.click.task import ClickTask
from rayrec.training import proof, step
from rayrec.training.step import TrainStep
from tests.helpers import SMALL, assert_same_arrays, table
from tests.shop import DIN, shop_table
from tests.triton_interpreter import interpreted, require_triton

PLAIN = {"train.kernels": "torch"}
DYNAMIC = {"features.sparse": {"columns": "C1..C5", "ids": "dynamic"}, "embeddings.min_count": 2}
HISTORIES = DIN | {
    "features.dense.columns": "place[0..1]",
    "features.fields": {
        "item": {"rows": 23},
        "seen": {"holds": "history", "separator": "^", "table": "item", "max_length": 3},
    },
    "embeddings.dim": 8,
}
SIZES = [16, 16, 5, 16, 16]  # of each rank's batches; the short one does not fit the graph


def train(settings, group, fault=None, sizes=SIZES, stop_after=None):
    """Train as the loop does. Returns all that a checkpoint would hold, and how the steps went."""
    from tests.gpu import graphs, simulated

    config = load_config(settings, {"train.batch_size": 16 * group.size})
    make_table = shop_table if config.model.name == "din" else table
    encoder = config.build_task().inputs.encoder()
    rows = encoder.encode(make_table(16 * len(sizes), group.rank))[0]
    batches = [SimpleNamespace(rows=slice_rows(rows, 16 * n, 16 * n + size)) for n, size in enumerate(sizes)]
    notes, pending, losses = [], [], []
    with graphs.on(), ExitStack() as stack:
        if fault:
            fault(stack, group)
        train_step = TrainStep.fresh(config, group)
        with closing(train_step.working_ahead(iter(batches), 0, notes.append)) as ahead:
            for number, batch in enumerate(ahead):
                if number == 0:
                    simulated.reset()
                pending.append(train_step.step(batch.rows, number, 1 / (1 + number)))
                if len(pending) > 1:
                    losses.append(pending.pop(0)().loss)
                if number == stop_after:
                    break
        losses.append(pending.pop()().loss)
    waits, launches = dict(simulated.waits), dict(simulated.launches)
    state = train_step.network.model.state_dict() | train_step.dense.state()
    arrays = {name: value.cpu().numpy() for name, value in state.items()} | {"losses": np.array(losses)}
    for rows in train_step.network.tables.collections.values():
        for number, (weights, state) in enumerate(rows.parts()):
            arrays |= {f"{number}/{name}": array for name, array in (weights | state).items()}
    return SimpleNamespace(arrays=arrays, notes=notes, waits=waits, launches=launches, scale=train_step.loss_scale)


def fast_and_plain(settings, group, **options):
    return train(settings, group, **options), train(settings | PLAIN, group, sizes=options.get("sizes", SIZES))


@pytest.mark.parametrize(
    ("size", "settings", "replays"),
    [
        (1, SMALL | {"model.dropout": 0.3}, 4),
        (1, SMALL | {"model": {"name": "dcn_v2"}, "optimizer.name": "lamb", "embeddings.optimizer.name": "adam"}, 4),
        (2, SMALL | DYNAMIC | {"embeddings.max_rows": 20}, 4),
        (2, SMALL | {"embeddings.replicate_below": 200, "train.clip_norm": 0.1}, 4),
        (2, HISTORIES, 0),
    ],
)
def test_the_fast_path_trains_the_plain_paths_bits(simulated_gpu, size, settings, replays):
    for fast, plain in simulated_gpu.run(size, partial(fast_and_plain, settings), one_machine=replays == 0):
        assert fast.notes == []
        assert fast.launches.get("graph replay", 0) == replays
        assert fast.waits == {}
        assert_same_arrays(fast.arrays, plain.arrays)


def start_without_rows_on_rank_one(group):
    return fast_and_plain(SMALL, group, sizes=[0, 16] if group.rank else [1, 16])


def test_a_short_first_batch_still_gives_a_graph_for_the_full_ones(simulated_gpu):
    for fast, plain in simulated_gpu.run(2, start_without_rows_on_rank_one):
        assert (fast.notes, fast.launches["graph replay"]) == ([], 1)
        assert_same_arrays(fast.arrays, plain.arrays)


def stop_and_end(group):
    return train(SMALL | DYNAMIC, group, stop_after=1), train(SMALL | DYNAMIC | PLAIN, group, stop_after=1)


def test_a_batch_that_was_prepared_but_not_trained_leaves_no_rows_or_counts(simulated_gpu):
    for fast, plain in simulated_gpu.run(2, stop_and_end):
        assert_same_arrays(fast.arrays, plain.arrays)


def fail_to_collate_step_two(stack, group):
    def collate(task, rows, seed, real=ClickTask.collate):
        if group.rank == 1 and seed[1] == 2:
            raise ValueError("bad rows")
        return real(task, rows, seed)

    stack.enter_context(patch.object(ClickTask, "collate", collate))


def test_a_run_ends_well_before_a_batch_that_one_rank_cannot_collate(simulated_gpu):
    for fast in simulated_gpu.run(2, partial(train, SMALL, fault=fail_to_collate_step_two, stop_after=1)):
        assert len(fast.arrays["losses"]) == 2


def rank_one_has_no_openmp(stack, group):
    stack.enter_context(patch.object(step, "can_compute_in_background", lambda: group.rank != 1))


def test_no_rank_works_ahead_if_one_cannot(simulated_gpu):
    for fast, plain in simulated_gpu.run(2, partial(fast_and_plain, SMALL, fault=rank_one_has_no_openmp)):
        assert fast.notes == []
        assert_same_arrays(fast.arrays, plain.arrays)


def test_fp16_skips_the_same_steps_without_waiting(simulated_gpu):
    half = SMALL | {"train.precision": "fp16", "train.loss_scale": {"initial": 2**24, "factor": 16, "window": 2}}
    ((fast, plain),) = simulated_gpu.run(1, partial(fast_and_plain, half, sizes=[16] * 8))
    assert 1 < plain.scale.skipped < 7
    assert (fast.notes, fast.waits, fast.scale) == ([], {}, plain.scale)
    assert_same_arrays(fast.arrays, plain.arrays)


def normalise_batches(stack, group):
    def build_model(task, real=ClickTask.build_model):
        model = real(task)
        model.top = torch.nn.Sequential(model.top, torch.nn.BatchNorm1d(16))
        return model

    stack.enter_context(patch.object(ClickTask, "build_model", build_model))


def with_running_means(group):
    return [train(SMALL | path, group, normalise_batches) for path in ({}, PLAIN)]


def test_the_proof_leaves_a_models_buffers_as_they_were(simulated_gpu):
    ((fast, plain),) = simulated_gpu.run(1, with_running_means)
    assert (fast.notes, fast.arrays["top.1.num_batches_tracked"]) == ([], len(SIZES))
    assert_same_arrays(fast.arrays, plain.arrays)


def with_a_loss_that_changes(group):
    late = SimpleNamespace(factor=1)

    def fading(outputs, labels):
        return late.factor * (outputs - labels) ** 2

    def fade_after_the_proof(stack, group):
        late.factor = 1

        def take_step(train_step, rows, number, *arguments, real=TrainStep.step):
            late.factor = 1 / (2 + number)
            return real(train_step, rows, number, *arguments)

        stack.enter_context(patch.object(TrainStep, "step", take_step))

    with patch.dict(plugins.registry.losses):
        plugins.loss(fading)
        return [train(SMALL | {"features.loss": "fading"} | path, group, fade_after_the_proof) for path in ({}, PLAIN)]


def test_a_users_loss_is_not_frozen_in_a_graph(simulated_gpu):
    ((fast, plain),) = simulated_gpu.run(1, with_a_loss_that_changes)
    assert fast.notes == []
    assert_same_arrays(fast.arrays, plain.arrays)


def look_up_twice(stack, group):
    def loss(task, network, batch, once=ClickTask.loss):
        return once(task, network, batch) + once(task, network, batch) / 2

    stack.enter_context(patch.object(ClickTask, "loss", loss))


def with_two_lookups(group):
    return [train(SMALL | DYNAMIC | path, group, look_up_twice) for path in ({}, PLAIN)]


def test_a_task_may_look_up_more_than_once(simulated_gpu):
    for fast, plain in simulated_gpu.run(2, with_two_lookups):
        assert fast.notes == []
        assert_same_arrays(fast.arrays, plain.arrays)


# Planted faults. Each is on the last rank alone.


def graph_keeps_its_batch(stack):
    from rayrec.training import dense_pass

    stack.enter_context(patch.object(dense_pass, "tensors_of", lambda batch: []))


def graph_keeps_its_dropout_mask(stack):
    from tests.gpu import graphs

    def replay(graph, real=graphs.Graph.replay):
        torch.default_generator.manual_seed(0)
        real(graph)

    stack.enter_context(patch.object(graphs.Graph, "replay", replay))


def capture_fails(stack):
    stack.enter_context(patch.object(torch.cuda, "graph", side_effect=RuntimeError("CUDA error: no capture")))


def compiler_is_wrong(stack):
    stack.enter_context(patch.object(torch, "compile", lambda model, options: lambda *inputs: 1.5 * model(*inputs)))


def copy_is_lost(stack):
    def send(packed, to_device, real=PackedArrays.send):
        return real(packed, lambda array: to_device(torch.zeros_like(array)))

    stack.enter_context(patch.object(PackedArrays, "send", send))


def kernels_do_nothing(stack):
    def launch(kernel, num_programs, num_warps, arguments):
        if "result" in arguments:
            arguments["result"].zero_()

    stack.enter_context(patch.object(proof, "has_triton", lambda: True))
    stack.enter_context(patch.object(triton_launch, "launch", launch))


def with_fault(plant, group):
    def fault(stack, group):
        stack.enter_context(patch.object(torch, "compile", lambda model, options: model))
        if group.rank == group.size - 1:
            plant(stack)

    settings = SMALL | {"model.dropout": 0.3, "train.compile": True}
    return train(settings, group, fault, [16, 16]), train(settings | PLAIN, group, fault, [16, 16])


@pytest.mark.parametrize(
    ("plant", "words"),
    [
        (graph_keeps_its_batch, "in the CUDA graph differs"),
        (graph_keeps_its_dropout_mask, "in the CUDA graph differs"),
        (capture_fails, "raised RuntimeError: CUDA error: no capture"),
        (compiler_is_wrong, "differs"),
        (copy_is_lost, "differs"),
        (kernels_do_nothing, "lookup 1 of scratch step 0 differs"),
    ],
)
def test_a_fault_on_one_rank_sends_all_down_the_plain_path(simulated_gpu, plant, words):
    for fast, plain in simulated_gpu.run(2, partial(with_fault, plant)):
        (note,) = fast.notes
        assert "failed its proof on rank 1" in note
        assert words in note
        assert fast.launches == plain.launches
        assert_same_arrays(fast.arrays, plain.arrays)


def with_triton(rate_error, group):
    launched = []

    def switch_on(stack, group):
        stack.enter_context(patch.multiple(proof, has_triton=lambda: True, _SCRATCH_IDS=401, _SCRATCH_ROWS=53))
        stack.enter_context(interpreted(launched.append))

        def update_rows(*arguments, real=triton_launch.update_rows):
            real(*arguments[:-2], arguments[-2] * rate_error, arguments[-1])

        stack.enter_context(patch.object(triton_launch, "update_rows", update_rows))

    settings = SMALL | DYNAMIC | {"train.precision": "fp32", "embeddings.optimizer.name": "adam"}
    return *fast_and_plain(settings, group, fault=switch_on, sizes=[16] * 3), launched


@pytest.mark.parametrize("size", [1, 2])
def test_the_triton_kernels_train_as_torch_does(simulated_gpu, size):
    require_triton()
    for fast, plain, launched in simulated_gpu.run(size, partial(with_triton, 1)):
        assert (fast.notes, launched.count("update_rows")) == ([], 3 + 3)  # in the proof, and in the steps
        for name, expected in plain.arrays.items():
            np.testing.assert_allclose(fast.arrays[name], expected, rtol=1e-3, atol=1e-5, err_msg=name)


def test_the_proof_finds_a_row_update_that_is_off_by_one_percent(simulated_gpu):
    require_triton()
    ((fast, plain, _),) = simulated_gpu.run(1, partial(with_triton, 1.01))
    assert "change of the rows' weights" in fast.notes[0]
    assert_same_arrays(fast.arrays, plain.arrays)


def step_alone_with_a_failing_capture():
    config = load_config(SMALL)
    train_step = TrainStep.fresh(config, ProcessGroup(device="cuda:0"))
    with ExitStack() as stack, warnings.catch_warnings(record=True, action="always") as caught:
        capture_fails(stack)
        totals = train_step.step(train_step.task.inputs.encoder().encode(table(8))[0], 0)()
    return totals.targets, [str(warning.message) for warning in caught]


def test_a_step_by_itself_warns_of_a_failed_proof(simulated_gpu):
    targets, messages = simulated_gpu.call(step_alone_with_a_failing_capture)
    assert targets == 8
    assert any("takes the plain path" in message for message in messages)


@pytest.mark.parametrize("size", [1, 2])
def test_a_terabyte_step_keeps_to_its_budget(simulated_gpu, size):
    from benchmarks.launches import measure

    for cost in simulated_gpu.run(size, partial(measure, {}, 32, 2)):
        assert cost.launches <= 50
        assert cost.copies <= 3
        assert cost.waits == 0
