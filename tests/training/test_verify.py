"""The real step against torch.optim in one plain process, through the machinery of `rayrec verify`."""

import pytest
import torch

from rayrec.cli import main
from rayrec.config.loading import load_config
from rayrec.embeddings import sharded as tables
from rayrec.ops import interaction
from rayrec.training.launch import execute_locally, without_folder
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


def assert_matches(settings, overrides, execute=execute_locally, tolerance=1e-3):
    if overrides.get("model.name"):
        settings = {key: value for key, value in settings.items() if key != "model"}
    plan = Plan.of(load_config(settings, overrides))
    checks = list(compare_with_reference(plan, 5, without_folder(TrainBriefly(5), plan, execute)))
    assert {check.kind for check in checks if check.name == "tables.ids"} == {"update", "gradient"}
    assert [check for check in checks if not check.error < tolerance] == []


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda each: each["embeddings.optimizer"]["name"])
def test_optimizers(settings, optimizer, kernels):
    assert_matches(settings, optimizer | {"train.kernels": kernels})


@pytest.mark.parametrize("clipping", [{}, {"train.clip_norm": 0.05}, {"train": {"clip_norm": 0.02, "clip_each": True}}])
@pytest.mark.parametrize("name", ["momentum", "lamb"])
def test_dense_optimizers_and_clipping(settings, name, clipping):
    assert_matches(settings, {"optimizer": {"name": name, "weight_decay": 0.01, "eps": 1e-6}} | clipping)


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
    right = tables.sum_by_index
    monkeypatch.setattr(tables, "sum_by_index", lambda *arguments: right(*arguments).roll(1, 0))
    code, mismatches = verify(capsys)
    assert (code, "tables.ids" in mismatches) == (1, True)
