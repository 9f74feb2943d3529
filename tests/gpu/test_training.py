"""Every task trains on a GPU, in its default precision of bf16, as it does on a CPU and without waiting for it."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch

import rayrec
from rayrec.config.loading import load_config
from rayrec.data.loader import LocalLoader
from rayrec.data.preparation import run_here
from rayrec.ops import attention, softmax
from rayrec.runtime.network import build_model
from rayrec.runtime.process import computing
from rayrec.training.launch import Driver, launch
from rayrec.training.preparation import prepare
from tests.gpu import graphs, shim
from tests.gpu.problems import PROBLEMS, STEPS
from tests.gpu.processes import counting_waits
from tests.helpers import train

WARM_UP_STEPS = 5  # in which a run may wait, to check and to record its fast path


class _WaitWatcher(Driver):
    """Notes the waits so far each time that the loop asks whether to stop, which it does once in each step."""

    def __init__(self, waits):
        self.events = []
        super().__init__(self.events.append)
        self._waits = waits
        self.noted = []

    def stop_requested(self):
        self.noted.append(self._waits())
        return False


def _train_without_waits(job, plan, group):
    cuda_graphs = graphs.on() if shim.is_loaded else nullcontext()
    with computing(1, plan.config.train.kernels), cuda_graphs, counting_waits() as waits:
        watcher = _WaitWatcher(waits)
        outcome = job(plan, group, LocalLoader(plan.sources, group.rank, group.size), watcher)
    fallbacks = [event["text"] for event in watcher.events if "plain path" in event.get("text", "")]
    assert not fallbacks, fallbacks
    waits_in_steps = watcher.noted[STEPS - 1] - watcher.noted[WARM_UP_STEPS]
    assert not waits_in_steps, f"the host waited at {dict(waits_in_steps)}"
    return outcome


def _dense_change(model):
    """All dense weights minus their initial values, as one vector."""
    initial = build_model(model.task, model.config.seed)
    model.task.freeze(initial)
    pairs = zip(model.network.model.parameters(), initial.parameters(), strict=True)
    return torch.cat([(trained - start).detach().flatten() for trained, start in pairs]).numpy()


def _relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("name", PROBLEMS)
def test_a_run_is_close_to_the_cpus_and_its_steps_never_wait(gpu, cpu_run, tmp_path, name, size):
    settings, expected = cpu_run(name)

    def execute(job, plan, driver):
        return gpu.run(size, partial(_train_without_waits, job, prepare(plan, run_here)))[0]

    result = launch(load_config(settings, {"run.dir": str(tmp_path)}), execute, 0)
    assert (result["device"], result["workers"], result["digest"]) == ("cuda", size, expected["digest"])
    assert result["loss"] == pytest.approx(expected["loss"], rel=0.01)
    for metric in {"logloss", "rmse", "rmse/price", "ndcg@20", "perplexity"} & expected["metrics"].keys():
        assert result["metrics"][metric] == pytest.approx(expected["metrics"][metric], rel=0.05)

    model, cpu_model = rayrec.load(tmp_path, "cpu"), rayrec.load(expected["run_dir"], "cpu")
    if name != "only_ids":  # whose weights are all in a table
        error = _relative_error(_dense_change(model), _dense_change(cpu_model))
        assert error < 0.15
        if not torch.cuda.is_available() or torch.cuda.is_bf16_supported(including_emulation=False):
            assert error > 1e-4  # which fp32 would not reach
    for collection, cpu_rows in cpu_model.network.tables.collections.items():
        rows = model.network.tables.collections[collection]
        keys = np.concatenate([part.keys for part in cpu_rows.parts])
        assert rows.num_rows == cpu_rows.num_rows
        assert _relative_error(rows.read(keys), cpu_rows.read(keys)) < 0.3


def _observe_calls(settings, folder, module_name, function_name, observe):
    """What `observe` makes of the arguments of each call to a function, in one step of training."""
    module = {"attention": attention, "softmax": softmax}[module_name]
    function = getattr(module, function_name)
    observed = set()

    def spy(*args):
        observed.add(observe(*args))
        return function(*args)

    with pytest.MonkeyPatch.context() as patch, graphs.on():
        patch.setattr(module, function_name, spy)
        patch.setattr("rayrec.training.loop.profile_of_run", lambda *_: None)  # which scores, and does so in fp32
        train(settings, train__max_steps=1, data__valid=None, run__dir=folder)
    return observed


def _types(*tensors):
    return tuple(tensor.dtype for tensor in tensors)


def _may_use_cudnn(queries, *others):
    return queries.is_cuda and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("name", ["srgnn", "causal"])
def test_the_products_of_a_session_softmax_are_in_bf16(simulated_gpu, cpu_run, tmp_path, name):
    observed = simulated_gpu.call(_observe_calls, cpu_run(name)[0], tmp_path, "softmax", "times_transposed", _types)
    assert observed == {(torch.bfloat16, torch.bfloat16)}


def test_attention_never_goes_to_cudnn(simulated_gpu, cpu_run, tmp_path):
    spied = "attention", "scaled_dot_product_attention"
    assert simulated_gpu.call(_observe_calls, cpu_run("seq2seq")[0], tmp_path, *spied, _may_use_cudnn) == {False}


def _buckets_on_gpu():
    return attention.distance_buckets(torch.device("cuda")).tolist()


def test_the_buckets_of_distances_are_prophetnets(gpu):
    # Bucket 16 + n starts at the distance 16 * 8 ** (n / 16). In whole numbers, nothing is rounded.
    far = [15 + sum(distance**16 >= 16**16 * 8**n for n in range(16)) for distance in range(16, 129)]
    assert gpu.call(_buckets_on_gpu) == [*range(16), *far]
