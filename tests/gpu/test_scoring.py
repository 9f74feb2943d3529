"""Scoring takes a GPU where there is one, and gives the CPU's results."""

import copy
import pickle
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import rayrec
from rayrec.inference import files, network
from rayrec.inference.load import open_model
from rayrec.inference.model import Model
from rayrec.runtime.cuda import CudaObstacle
from tests.commands import cli, cli_json
from tests.gpu.problems import PROBLEMS
from tests.helpers import table, train


def _with_devices(function):
    """The result of `function()`, and the types of the devices that its models scored on."""
    devices = set()
    in_batches = Model._in_batches

    def spy(model, *args):
        devices.add(model.device.type)
        devices.update(weight.device.type for weight in model.network.model.parameters())
        return in_batches(model, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Model, "_in_batches", spy)
        return function(), devices


def _evaluate_and_predict(run, data, out, *options):
    metrics = cli_json("eval", run, data, *options)["metrics"]
    cli("predict", run, data, "-o", out, *options)
    return metrics, pq.read_table(out).to_pydict()


@pytest.mark.parametrize("name", PROBLEMS)
def test_eval_and_predict_give_the_results_of_the_cpu(gpu, cpu_run, tmp_path, name):
    settings, result = cpu_run(name)
    score = partial(_evaluate_and_predict, result["run_dir"], settings["data"]["valid"])
    (metrics, columns), devices = gpu.call(_with_devices, partial(score, tmp_path / "gpu.parquet"))
    assert devices == {"cuda"}
    cpu_metrics, cpu_columns = score(tmp_path / "cpu.parquet", "--device", "cpu")
    assert metrics == pytest.approx(cpu_metrics, rel=1e-3)
    assert columns.keys() == cpu_columns.keys()
    for column, expected in cpu_columns.items():
        if column.startswith("score"):
            np.testing.assert_allclose(columns[column], expected, rtol=1e-3)
        elif column == "items":  # further down, rounding may swap two items
            assert [items[0] for items in columns[column]] == [items[0] for items in expected]
        else:
            assert columns[column] == expected


def _score_in_every_way(run, data, out, device):
    options = ["--device", device] if device else []
    keywords = {"device": device} if device else {}
    cli("predict", run, data, "-o", out, *options)
    cli("eval", run, data, "--importance", *options)
    rayrec.load(run, **keywords).predict(table(5))
    assert cli_json("compare", run, run, data, *options) == rayrec.compare(run, run, data, **keywords)


@pytest.mark.parametrize(("device", "expected"), [(None, "cuda"), ("cuda", "cuda"), ("cpu", "cpu")])
def test_commands_and_calls_follow_the_choice_of_device(gpu, cpu_run, tmp_path, device, expected):
    settings, result = cpu_run("plain")
    score = partial(_score_in_every_way, result["run_dir"], settings["data"]["valid"], tmp_path / "out.csv", device)
    assert gpu.call(_with_devices, score)[1] == {expected}


def _device_without_gpus(run):
    with files.without_gpus():
        return files.Scorer(open_model(run)).model.device.type


def test_a_task_that_reserved_no_gpu_takes_none(gpu, cpu_run):
    assert gpu.call(_device_without_gpus, cpu_run("plain")[1]["run_dir"]) == "cpu"


def _copy_and_pickle(run, rows, mmap):
    model = rayrec.load(run, mmap=mmap)
    expected = model.predict(rows)
    pickled = pickle.dumps(model)
    for copied in (copy.copy(model), copy.deepcopy(model), pickle.loads(pickled), model):
        assert copied.device.type == "cuda"
        assert copied.predict(rows) == expected
    return pickled, expected["score"].to_numpy(), model.onnx_inputs(rows)


@pytest.mark.parametrize(("precision", "mmap", "tolerance"), [("auto", True, 1e-4), ("bf16", False, 0.05)])
def test_a_model_on_a_gpu_copies_and_its_pickle_opens_anywhere(gpu, cpu_run, tmp_path, precision, mmap, tolerance):
    train(cpu_run("dynamic")[0], train__precision=precision, cluster__device="cpu", run__dir=tmp_path)
    rows = table(50, seed=1)
    pickled, scores, onnx_inputs = gpu.call(_copy_and_pickle, tmp_path, rows, mmap)
    here = pickle.loads(pickled)
    assert here.device.type == ("cuda" if torch.cuda.is_available() else "cpu")
    np.testing.assert_allclose(here.predict(rows)["score"], scores, rtol=tolerance)
    np.testing.assert_equal(onnx_inputs, rayrec.load(tmp_path, "cpu").onnx_inputs(rows))


def _recommend(run, sessions):
    return rayrec.load(run).predict(sessions, top_k=3, exclude_seen=True)["items"].to_pylist()


def test_seen_items_are_left_out(gpu, cpu_run):
    run, sessions = cpu_run("causal")[1]["run_dir"], pa.table({"items": [["1", "2"], [], ["7"]]})
    expected = rayrec.load(run, "cpu").predict(sessions, top_k=3, exclude_seen=True)["items"].to_pylist()
    assert gpu.call(_recommend, run, sessions) == expected


def test_a_device_that_is_unknown_or_absent_is_refused(cpu_run, monkeypatch):
    settings, result = cpu_run("plain")
    evaluate = partial(cli, "eval", result["run_dir"], settings["data"]["valid"], "--device", code=2)
    assert "auto, cpu or cuda, not gpu" in evaluate("gpu")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "Scoring cannot use CUDA" in evaluate("cuda")


def test_a_card_that_cannot_be_used_leaves_scoring_to_the_cpu_and_says_why(cpu_run, monkeypatch):
    monkeypatch.setattr(network, "cuda_obstacle", lambda: CudaObstacle("The driver is too old.", has_card=True))
    with pytest.warns(UserWarning, match="The driver is too old"):
        assert rayrec.load(cpu_run("plain")[1]["run_dir"]).device.type == "cpu"
