"""The real step against torch.optim in one plain process, through the machinery of `rayrec verify`."""

from typing import get_args

import pytest
import torch

from rayrec.cli import main
from rayrec.config.loading import load_config
from rayrec.embeddings import sharded
from rayrec.ops import interaction
from rayrec.optim.config import DenseOptimizerConfig
from rayrec.training.launch import execute_locally, run_without_folder
from rayrec.training.plan import Plan
from rayrec.training.verify import TrainBriefly, compare_with_reference

DYNAMIC = {"features.sparse.ids": "dynamic"}
OPTIMIZERS = [
    {
        "embeddings.optimizer": {"name": name, "weight_decay": 0.05, "eps": 1e-6},
        "optimizer": {"name": name.removeprefix("rowwise_"), "weight_decay": 0.01, "eps": 1e-6},
        "schedule": {"warmup_steps": 2, "decay_steps": 5},
    }
    for name in ("sgd", "adagrad", "rowwise_adagrad", "adam")
]
LAYOUTS = {
    "sharded": {},
    "replicated": {"embeddings.replicate_below": 200, "embeddings.optimizer.name": "adam"},
    "shared": {
        "features.sparse": {"shared": True, "rows": 211},
        "embeddings.dim": 20,
        "model.name": "dnn",
        "model.mlp": 9,
    },
    "shared and replicated": {"features.sparse": {"shared": True, "rows": 211}, "embeddings.replicate_below": 999},
    "dynamic": DYNAMIC,
    "dynamic with limits": DYNAMIC | {"embeddings.min_count": 2, "embeddings.max_rows": 101},
    "on disk": DYNAMIC | {"embeddings.placement": "disk", "train.batch_size": 600},
    "fewer rows than ranks": {"train.batch_size": 1},
}


def checks_of(settings, overrides, execute=execute_locally):
    if overrides.get("model.name"):
        settings = {key: value for key, value in settings.items() if key != "model"}
    plan = Plan.of(load_config(settings, overrides))
    return list(compare_with_reference(plan, 5, run_without_folder(TrainBriefly(5), plan, execute)))


def assert_matches(settings, overrides, execute=execute_locally, tolerance=1e-3):
    checks = checks_of(settings, overrides, execute)
    assert {check.kind for check in checks if check.name == "tables.ids"} == {"update", "gradient"}
    assert [check for check in checks if not check.error < tolerance] == []


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda each: each["embeddings.optimizer"]["name"])
def test_optimizers(settings, optimizer, kernels):
    assert_matches(settings, optimizer | {"train.kernels": kernels})


@pytest.mark.parametrize("clipping", [{}, {"train.clip_norm": 0.05}, {"train": {"clip_norm": 0.02, "clip_each": True}}])
@pytest.mark.parametrize("name", ["momentum", "adamw", "lamb"])
def test_dense_optimizers_and_clipping(settings, name, clipping):
    assert_matches(settings, {"optimizer": {"name": name, "weight_decay": 0.01, "eps": 1e-6}} | clipping)


@pytest.mark.parametrize("name", get_args(DenseOptimizerConfig.model_fields["name"].annotation))
def test_every_dense_optimizer_with_strong_weight_and_cosine_decay(settings, name):
    optimizer = {"name": name, "weight_decay": 0.5, "eps": 1e-6}
    assert_matches(settings, {"optimizer": optimizer, "schedule": {"decay": "cosine", "decay_steps": 5}})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_rank(settings, layout):
    assert_matches(settings, LAYOUTS[layout])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("size", "kernels", "one_machine"), [(2, "torch", False), (2, "auto", False), (3, "auto", True)]
)
def test_several_ranks(ranks, settings, layout, size, kernels, one_machine):
    assert_matches(settings, LAYOUTS[layout] | {"train.kernels": kernels}, ranks.executor(size, one_machine))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("overrides", [*OPTIMIZERS, *LAYOUTS.values(), {"embeddings.placement": "host"}])
def test_gpu(settings, overrides):
    assert_matches(settings, overrides | {"cluster.device": "cuda", "train.precision": "fp32"}, tolerance=0.01)


@pytest.mark.parametrize("layout", ["sharded", "dynamic"])
@pytest.mark.parametrize(
    "device",
    [
        pytest.param({"cluster.device": "cpu", "train": {"precision": "bf16", "kernels": "torch"}}, id="as on a GPU"),
        pytest.param(
            {"cluster.device": "cuda"},
            id="the default of a GPU",
            marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")],
        ),
    ],
)
def test_bf16_differs_from_the_reference_by_its_rounding(settings, device, layout):
    # With SGD the error of an update is that of its gradient. Adaptive optimizers magnify it where that is near zero.
    sgd = {"optimizer": {"name": "sgd", "lr": 0.1}, "embeddings.optimizer.name": "sgd", "train.batch_size": 600}
    checks = checks_of(settings, LAYOUTS[layout] | sgd | device)
    assert {check.kind for check in checks if check.name == "tables.ids"} == {"update", "gradient"}
    assert [check for check in checks if not check.error < 0.15] == []
    if device["cluster.device"] == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False):
        assert max(check.error for check in checks) > 1e-3  # fp32 stays below this


def verify(capsys, *overrides):
    with pytest.raises(SystemExit) as stop:
        main(["verify", "demo", "train.batch_size=128", "cluster.device=cpu", *overrides])
    return stop.value.code, [line.split()[0] for line in capsys.readouterr().out.splitlines() if "MISMATCH" in line]


def test_verify_passes(capsys):
    assert verify(capsys) == (0, [])


def test_verify_fails_when_a_gradient_is_wrong(capsys, monkeypatch):
    right = interaction._backward

    def five_percent_off(*arguments):
        right(*arguments)
        arguments[-1][...] *= 1.05

    monkeypatch.setattr(interaction, "_backward", five_percent_off)
    assert verify(capsys) == (1, ["tables.ids"])


def test_verify_fails_when_an_update_is_wrong(capsys, monkeypatch):
    right = sharded.sum_by_index
    monkeypatch.setattr(sharded, "sum_by_index", lambda *arguments: right(*arguments).roll(1, 0))
    code, mismatches = verify(capsys)
    assert (code, "tables.ids" in mismatches) == (1, True)
