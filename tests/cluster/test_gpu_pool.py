"""Which GPUs of a cluster score."""

import pytest

from rayrec.cluster.scoring import gpu_pool
from rayrec.errors import UserError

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
