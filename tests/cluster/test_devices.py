"""Choosing the device where Ray counts GPUs that torch cannot use. No Ray is started here."""

import pytest
import torch

from rayrec import UserError
from rayrec.cli import main
from rayrec.cluster.devices import without_unusable_gpus
from rayrec.cluster.resources import allocate, allocate_trials
from rayrec.config.schema import ClusterConfig
from rayrec.runtime import cuda
from rayrec.runtime.cuda import CudaObstacle, cuda_obstacle

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12020). Please update your GPU driver"


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Make torch behave as a build for `cuda_version` does where starting CUDA fails with `error`."""

    def become(cuda_version, error="", has_card=True):
        def init():
            raise RuntimeError(error)

        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.version, "cuda", cuda_version)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "init", init)
        monkeypatch.setattr(cuda, "_DRIVER_DEVICE", str(tmp_path if has_card else tmp_path / "absent"))

    return become


def seen(config, gpus, obstacles, growing=False):
    """The resources that a run sees on nodes with so many GPUs, and what the user is told."""
    nodes = [{"NodeManagerAddress": f"host{n}", "Resources": {"CPU": 8, "GPU": count}} for n, count in enumerate(gpus)]
    notes = []
    return without_unusable_gpus(config, nodes, growing, lambda _: obstacles, notes.append), notes


@pytest.mark.parametrize(
    ("build", "error", "has_card", "advice"),
    [
        (None, "", False, "There is no NVIDIA GPU"),
        (None, "", True, "Install a CUDA build"),
        ("13.0", OLD_DRIVER, True, "driver is too old for CUDA 13.0"),
        ("13.0", "Found no NVIDIA driver on your system.", False, "Found no NVIDIA driver"),
    ],
)
def test_auto_passes_over_a_gpu_that_only_ray_counts(machine, build, error, has_card, advice):
    machine(build, error, has_card)
    assert cuda_obstacle().has_card == has_card
    nodes, (note,) = seen(ClusterConfig(), [1], [cuda_obstacle()])
    assert not allocate(ClusterConfig(), nodes).on_gpu
    assert note.startswith("Training on the CPU.")
    assert advice in note


@pytest.mark.parametrize(("capability", "usable"), [((7, 0), False), ((7, 5), True), ((8, 9), True), ((12, 1), True)])
def test_a_card_older_than_all_of_torchs_kernels_is_not_usable(monkeypatch, capability, usable):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_100", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    assert (cuda_obstacle() is None) == usable


def test_two_workers_on_one_gpu_train_on_the_cpu():
    config = ClusterConfig(workers=2)
    nodes, (note,) = seen(config, [1], [None])
    assert not allocate(config, nodes).on_gpu
    assert not allocate_trials(config, None, nodes)[0].on_gpu
    assert note.startswith("Training on the CPU: 2 workers cannot share")


@pytest.mark.parametrize(
    ("settings", "gpus", "growing"),
    [({}, [1], False), ({"workers": (1, 2)}, [1], False), ({"workers": 2}, [1, 1], False), ({"workers": 2}, [1], True)],
)
def test_gpus_that_serve_are_taken_without_a_word(settings, gpus, growing):
    config = ClusterConfig(**settings)
    nodes, notes = seen(config, gpus, [None] * len(gpus), growing)
    assert (allocate(config, nodes, growing).on_gpu, notes) == (True, [])


def test_a_request_for_gpus_never_ends_on_the_cpu():
    config = ClusterConfig(workers=2, device="cuda")
    nodes, _ = seen(config, [1], [None])
    with pytest.raises(UserError, match="do not fit"):
        allocate(config, nodes)


def test_one_bad_node_is_named_and_not_counted():
    nodes, (note,) = seen(ClusterConfig(), [4, 4], [None, CudaObstacle("Its driver is old.", True)])
    assert [node.get("GPU") for node in nodes] == [4, None]
    assert note == "Ray counts a GPU on host1, but torch cannot use it. Its driver is old."


@pytest.mark.parametrize(("device", "code"), [("auto", 0), ("cuda", 2)])
def test_a_local_run_tells_of_an_old_driver(machine, capsys, tmp_path, device, code):
    machine("13.0", OLD_DRIVER)
    small = ["data.train=synthetic:2000", "data.valid=null", "train.max_steps=1", f"run.dir={tmp_path / 'run'}"]
    with pytest.raises(SystemExit) as stop:
        main(["train", "demo", "--local", *small, f"cluster.device={device}"])
    assert stop.value.code == code
    said = " ".join(capsys.readouterr().err.split())
    assert "The NVIDIA driver is too old for CUDA 13.0" in said
    assert ("Training on the CPU" in said) == (device == "auto")
