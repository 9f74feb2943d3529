from functools import cache

import pytest
import torch

from tests.gpu.problems import problem
from tests.gpu.processes import CudaRanks
from tests.helpers import train


@pytest.fixture(
    scope="session",
    params=[
        pytest.param("simulated_gpu", marks=pytest.mark.xdist_group("simulated_gpu")),
        pytest.param("real_gpu", marks=[pytest.mark.gpu, pytest.mark.xdist_group("real_gpu")]),
    ],
)
def gpu(request):
    """Processes with a GPU each. A test that uses them runs on the simulated GPU and, as `-m gpu`, on real ones."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def real_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    with CudaRanks() as pool:
        yield pool


@pytest.fixture(scope="session")
def cpu_run(tmp_path_factory):
    """A function from a problem's name to its settings and the result of training it on the CPU, in fp32."""

    @cache
    def run(name):
        folder = tmp_path_factory.mktemp(name)
        settings = problem(name, folder)
        return settings, train(settings, cluster__device="cpu", run__dir=folder / "run")

    return run
