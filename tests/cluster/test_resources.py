import pytest

from rayrec import UserError
from rayrec.cluster.resources import allocate
from rayrec.config.schema import ClusterConfig

GPU_NODE = {"CPU": 64, "GPU": 8, "accelerator_type:H100": 1}


@pytest.mark.parametrize("cpus", [1, 2, 3, 16, 96])
@pytest.mark.parametrize("workers", [1, 2, 3, 8])
@pytest.mark.parametrize("streams", [1, 4])
def test_training_and_validation_readers_always_have_room(cpus, workers, streams):
    found = allocate(ClusterConfig(workers=workers), [{"CPU": cpus}], streams=streams)
    assert workers * found.per_worker["CPU"] + (streams + 1) * found.readers * found.reader_cpus < cpus
    assert found.per_worker["CPU"] > 0 < found.reader_cpus
    assert 1 <= found.threads <= max(1, cpus // workers)


def test_auto_takes_gpus_where_there_are_some():
    assert not allocate(ClusterConfig(), [{"CPU": 4}]).on_gpu
    assert not allocate(ClusterConfig(device="cpu"), [GPU_NODE]).on_gpu
    found = allocate(ClusterConfig(workers=8, gpu_type="H100"), [{"CPU": 4}, GPU_NODE])
    assert found.per_worker == {"CPU": 3, "GPU": 1, "accelerator_type:H100": 0.001}


@pytest.mark.parametrize(
    "request_", [{"workers": 9}, {"gpu_type": "A100"}, {"cpus_per_worker": 65}, {"resources_per_worker": {"nvme": 1}}]
)
def test_what_a_fixed_cluster_cannot_give_is_refused(request_):
    with pytest.raises(UserError, match="do not fit"):
        allocate(ClusterConfig(**request_), [GPU_NODE])


def test_an_autoscaling_cluster_is_waited_for():
    found = allocate(ClusterConfig(workers=16, device="cuda"), [{"CPU": 2}], growing=True)
    assert (found.per_worker, found.fits_now, found.one_machine) == ({"CPU": 3, "GPU": 1}, False, False)
    assert found.reader_cpus > 0
