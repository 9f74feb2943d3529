"""Which GPUs of a cluster score."""

import pytest

from rayrec.cluster import devices
from rayrec.cluster.scoring import gpu_pool, usable_gpu_nodes
from rayrec.errors import UserError
from rayrec.runtime.cuda import CudaObstacle

HEAD = {"CPU": 4}
NODES = [HEAD, {"CPU": 96, "GPU": 8}, {"CPU": 8, "GPU": 1}]


@pytest.mark.parametrize(
    ("device", "free", "expected"),
    [
        ("auto", {"CPU": 108, "GPU": 9}, (9, 8)),
        ("auto", {"CPU": 6, "GPU": 2.5}, (2, 3)),
        ("auto", {"CPU": 60}, None),
        ("cuda", {"CPU": 60}, (9, 6)),
        ("cpu", {"CPU": 108, "GPU": 9}, None),
    ],
)
def test_auto_takes_the_free_gpus_and_cuda_waits_for_all(device, free, expected):
    assert gpu_pool(device, NODES, free, growing=False) == expected


def test_a_cluster_without_gpus():
    assert gpu_pool("auto", [HEAD], HEAD, growing=False) is None
    assert gpu_pool("cuda", [HEAD], HEAD, growing=True) == (1, 1)
    with pytest.raises(UserError, match="the cluster has no GPU"):
        gpu_pool("cuda", [HEAD], HEAD, growing=False)


def test_auto_leaves_the_gpus_that_torch_cannot_use(monkeypatch, capsys):
    nodes = [{"Alive": True, "NodeManagerAddress": f"host{at}", "Resources": node} for at, node in enumerate(NODES)]
    monkeypatch.setattr("ray.nodes", lambda: nodes)
    monkeypatch.setattr(devices, "can_grow", lambda config: False)
    monkeypatch.setattr(devices, "_ask_each_node", lambda _: [CudaObstacle(advice="Old driver.", has_card=True), None])
    assert gpu_pool("auto", usable_gpu_nodes("auto", private=False), {"CPU": 108, "GPU": 9}, growing=False) == (1, 8)
    assert "GPU on host1, but torch cannot use it" in capsys.readouterr().err
