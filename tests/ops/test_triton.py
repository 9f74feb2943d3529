"""Each Triton kernel against plain torch on the host: in the interpreter on the simulated GPU, and on a real one."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from rayrec.data.ragged import Ragged
from rayrec.ops.backend import Backend, backend_for, fast_gpu_path, fused_kernels
from rayrec.ops.gather_scatter import sum_by_index, take
from rayrec.ops.pooling import Bags, pool
from rayrec.ops.segments import PIECE, Segments
from rayrec.optim.config import TableOptimizerConfig
from rayrec.optim.row_optimizer import RowOptimizer
from rayrec.optim.row_store import WEIGHTS, RowStore
from tests.gpu import simulated
from tests.triton_interpreter import SEARCH_PATH, interpreted, require_interpreter, require_triton

RULES = ["sgd", "adagrad", "rowwise_adagrad", "adam"]


def on_gpu(value):
    if isinstance(value, tuple):
        return type(value)(*map(on_gpu, value))
    return value.cuda() if isinstance(value, torch.Tensor) else value


def random_places(num_keys, num_ids, hot=0):
    """Places [ids, 1] among the keys. The first key has none, and the second `hot` of them."""
    generator = np.random.default_rng(num_ids)
    places = np.append(generator.integers(2, num_keys, num_ids), np.ones(hot, np.int64))
    return torch.from_numpy(generator.permutation(places))[:, None]


def assert_close(ours, expected):
    torch.testing.assert_close(ours.cpu(), expected.float(), rtol=1e-4, atol=1e-4)


def check_lookup(widths, size):
    for width in widths:
        source = torch.randn(2 * size, width)
        rows = torch.randperm(2 * size)[:size]
        index = torch.randint(size, (size, 3))
        assert torch.equal(take(source.cuda(), index.cuda()).cpu(), source[index])
        assert torch.equal(take(source.cuda(), index.int().cuda()[:, 1], rows.cuda()).cpu(), source[rows[index[:, 1]]])
        assert take(source.cuda(), index[:0].cuda()).shape == (0, 3, width)


def check_sums(widths, size):
    for width, hot in zip(widths, [PIECE, max(PIECE, 20 * size) + 1, 0, 0, 0, 0], strict=False):
        index = random_places(size, 3 * size, hot)
        values = torch.randint(-99, 99, (len(index), 1, width + 1)) / 8  # exact in any order
        segments = on_gpu(Segments.of(index.numpy(), size))
        ours = sum_by_index(values.cuda()[..., 1:], index.cuda(), size, segments)
        assert torch.equal(ours.cpu(), torch.zeros(size, width).index_add(0, index[:, 0], values[:, 0, 1:]))
    with pytest.raises(ValueError, match="another lookup"):
        sum_by_index(values.cuda()[1:], index.cuda()[1:], size, segments)


def check_order_of_sums(widths, size):
    """A key's ids are added one after another, so the bits are those of the same loop on the host."""
    index = random_places(size, 5 * size)
    values = torch.randn(len(index), 1, widths[1])
    expected = np.zeros((size, widths[1]), np.float32)
    np.add.at(expected, index[:, 0].numpy(), values[:, 0].numpy())
    ours = sum_by_index(values.cuda(), index.cuda(), size, on_gpu(Segments.of(index.numpy(), size)))
    assert np.array_equal(ours.cpu().numpy(), expected)


def check_pooling(widths, size):
    lengths = np.arange(size) % 7
    weights = torch.randn(lengths.sum())
    lists = Ragged.of_lengths(lengths, weights.numpy())
    bags, offsets = on_gpu(Bags.of(lists)), torch.from_numpy(lists.offsets[:-1])
    index = random_places(size, len(weights))[:, 0]
    segments = on_gpu(Segments.of(index.numpy(), size))
    for width in widths:
        for with_lookup in (False, True):
            source = torch.randn(size if with_lookup else len(index), width, requires_grad=True)
            ids = index if with_lookup else torch.arange(len(index))
            expected = torch.nn.functional.embedding_bag(ids, source, offsets, mode="sum", per_sample_weights=weights)
            vectors = source.detach().cuda().requires_grad_()
            ours = pool(vectors, bags, index.cuda(), segments) if with_lookup else pool(vectors, bags)
            gradient = torch.randn(width, size).T
            ours.backward(gradient.cuda())
            expected.backward(gradient)
            assert_close(ours, expected)
            assert_close(vectors.grad, source.grad)


def check_updates(widths, size):
    """Against the torch form, which other tests compare with torch.optim."""
    for rule, width in ((rule, width) for rule in RULES for width in widths[:3]):
        optimizer = RowOptimizer(TableOptimizerConfig(name=rule, lr=0.1, weight_decay=0.01), lazy=True)
        arrays = {WEIGHTS: width} | optimizer.state_widths(width)
        ours, expected = (RowStore(2 * size, arrays, torch.device(device)) for device in ("cuda", "cpu"))
        expected.weights.normal_()
        ours.weights.copy_(expected.weights)
        scale = torch.tensor(0.5)
        for step in range(2):
            rows = torch.randperm(2 * size)[:size]
            index = random_places(size, size, hot=PIECE + 1 if (rule, width, step) == ("adam", widths[1], 0) else 0)
            gradients = torch.randint(-99, 99, (len(index), 1, width)) / 8
            summed = torch.zeros(size, width).index_add(0, index[:, 0], gradients[:, 0])
            with fused_kernels(False):
                optimizer.update(expected, rows, summed, scale, 0.7, step)
            if step == 0:
                segments = on_gpu(Segments.of(index.numpy(), size))
                rates = torch.from_numpy(optimizer.rates(0.7, step)).cuda()
                # The host's rate and step are wrong, to show that the device's are read.
                optimizer.update_by_id(
                    ours, rows.cuda(), gradients.cuda(), index.cuda(), segments, scale.cuda(), 9.0, 9, rates
                )
            else:
                optimizer.update(ours, rows.cuda(), summed.cuda(), scale, 0.7, step)
        before = {name: array.cpu().clone() for name, array in ours.arrays.items()}
        optimizer.update(ours, rows.cuda(), (summed / 0).cuda(), torch.tensor(0.0).cuda(), 1.0, 2)
        for name, array in ours.arrays.items():
            assert_close(array, expected.arrays[name])
            assert torch.equal(array.cpu(), before[name])


def check_rows_beyond_32_bits(widths, size):
    store = RowStore(2**25 + 2, {WEIGHTS: 64}, torch.device("cpu" if size < 100 else "cuda"))
    if store.weights.is_cpu:  # mapped memory costs nothing until it is touched
        store.arrays[WEIGHTS], store.device = simulated.GpuTensor(store.weights), simulated.CUDA
    rows = torch.tensor([2**25 + 1], dtype=torch.int32).cuda()
    optimizer = RowOptimizer(TableOptimizerConfig(name="sgd", lr=1.0), lazy=True)
    optimizer.update(store, rows, -torch.arange(64.0)[None].cuda(), torch.tensor(1.0), 1.0, 0)
    assert store.weights[-1].tolist() == take(store.weights, rows)[0].tolist() == list(range(64))


CHECKS = {
    check_lookup: {"gather"},
    check_sums: {"sum_spans"},
    check_order_of_sums: {"sum_spans"},
    check_pooling: {"gather", "sum_spans"},
    check_updates: {"sum_spans", "update_rows"},
    check_rows_beyond_32_bits: {"gather", "update_rows"},
}


def _interpret(check):
    torch.manual_seed(0)
    with interpreted(), fast_gpu_path(True):
        check([1, 20, 70], 7)
    return {name.removeprefix("triton ") for name in simulated.launches if name.startswith("triton ")}


@pytest.mark.parametrize("check", CHECKS)
def test_in_the_interpreter(simulated_gpu, check):
    require_interpreter()
    assert simulated_gpu.call(_interpret, check) == CHECKS[check]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("widths", [[1, 20, 128], [3, 16, 1000], [8, 300, 4096]])
@pytest.mark.parametrize("check", CHECKS)
def test_on_a_gpu(check, widths):
    require_triton()
    torch.manual_seed(0)
    with fast_gpu_path(True):
        check(widths, 3001)


def _choose_backends():
    x = torch.ones(2, device="cuda")
    assert backend_for(x) is Backend.TORCH
    with fast_gpu_path(True):
        assert backend_for(x) is Backend.TRITON
        assert backend_for(x.cpu()) is Backend.NUMBA
        assert backend_for(x, x.cpu()) is backend_for(x.bfloat16()) is Backend.TORCH
        with fused_kernels(False):
            assert backend_for(x) is Backend.TORCH


def test_triton_runs_only_inside_its_switch(simulated_gpu):
    simulated_gpu.call(_choose_backends)


@pytest.mark.parametrize("seed", range(5))
def test_segments_hold_each_id_once_in_short_spans(seed):
    generator = np.random.default_rng(seed)
    counts = generator.choice([0, 1, 2, PIECE, PIECE + 1, 2 * PIECE, 1000], 10 * seed)
    inverse = generator.permutation(np.repeat(np.arange(len(counts)), counts))
    order, spans, pieces = (array.numpy() for array in Segments.of(inverse, len(counts)))
    for key, (begin, end) in enumerate(spans):
        parts = pieces[begin - len(order) : end - len(order)] if counts[key] > PIECE else [(begin, end)]
        assert all(stop - start <= PIECE for start, stop in parts)
        places = np.concatenate([order[start:stop] for start, stop in parts])
        assert np.array_equal(places, np.flatnonzero(inverse == key))
    for outside in (-1, len(counts)):
        with pytest.raises(ValueError, match="outside"):
            Segments.of(np.append(inverse, outside), len(counts))


def test_every_kernel_compiles_without_spills(tmp_path):
    require_triton()
    path = os.pathsep.join([*sys.path, *SEARCH_PATH])
    environment = os.environ | {"PYTHONPATH": path, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.ops.compile_triton"]
    builds = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    kernels = ("gather", "sum_spans", "update_rows")
    assert {(build["kernel"], build["sm"]) for build in builds} == {(name, sm) for name in kernels for sm in (80, 90)}
    assert [build for build in builds if build["stack"] or build["local"] or build["has_atomics"]] == []
