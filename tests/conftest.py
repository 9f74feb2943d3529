import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

S3_SECRET = "not-a-real-secret"

# Before Ray is imported: any Ray that a test starts talks to 127.0.0.1 alone and leaves the real home folder alone.
_scratch = tempfile.TemporaryDirectory(prefix="rr", dir="/tmp", ignore_cleanup_errors=True)
if "RAYREC_TEST_HOME" not in os.environ:
    Path(_scratch.name, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(
        dict.fromkeys(("RAYREC_TEST_HOME", "HOME", "RAY_TMPDIR"), _scratch.name),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        GLOO_SOCKET_IFNAME="lo",
        AWS_EC2_METADATA_DISABLED="true",
        RAY_worker_niceness="0",  # or the tests that run beside a cluster would starve its workers
        GOMP_SPINCOUNT="10000",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("ray"):
            item.add_marker(pytest.mark.xdist_group("ray"))
        elif "simulated_gpu" in item.fixturenames:  # so that its processes start only once
            item.add_marker(pytest.mark.xdist_group("simulated_gpu"))


@pytest.fixture(autouse=True)
def no_plugins_from_other_tests():
    from rayrec import plugins

    for entries in (plugins.loaded, *vars(plugins.registry).values()):
        entries.clear()


@pytest.fixture(scope="module", autouse=True)
def one_thread_unless_testing_kernels(request):
    """Two processes share the cores, so a second thread is mostly waited for. Kernels are tested on several."""
    if request.path.parent.name in ("embeddings", "kernels", "models", "ops", "optim"):
        yield
        return
    import torch

    threads_before = torch.get_num_threads()
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rayrec.runtime.process._MAX_DEFAULT_THREADS", 1)
        yield
    torch.set_num_threads(threads_before)


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(os.environ.get("RAYREC_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the real data is neither beside the checkout nor in RAYREC_DATA")
    return folder


@pytest.fixture(scope="session")
def criteo(shared_data):
    return shared_data / "criteo"


@pytest.fixture(scope="session")
def logs(tmp_path_factory):
    """3,000 training rows in very uneven parts, one of them empty, and 700 for validation."""
    from tests.helpers import lines, write

    folder, rows = tmp_path_factory.mktemp("logs"), lines(3000)
    for number, (start, stop) in enumerate([(0, 2500), (2500, 2500), (2500, 2501), (2501, 3000)]):
        write(folder / "train" / f"part-{number}.tsv", rows[start:stop])
    write(folder / "valid.tsv", lines(700, seed=1))
    return folder


@pytest.fixture
def settings(logs, tmp_path):
    from tests.helpers import SMALL

    return SMALL | {
        "data.train": str(logs / "train"),
        "data.valid": str(logs / "valid.tsv"),
        "run.dir": str(tmp_path / "run"),
    }


@pytest.fixture(autouse=True)
def no_earlier_outage(monkeypatch):
    """An outage that one test provokes must not extend the stop of another."""
    monkeypatch.setattr("rayrec.retries._heard_at", None)


@pytest.fixture(scope="session")
def ranks():
    from tests.ranks import Ranks

    with Ranks() as pool:
        yield pool


@pytest.fixture(scope="session")
def simulated_gpu():
    """Processes with a simulated GPU each. See tests/gpu/processes.py."""
    from tests.gpu import shim
    from tests.gpu.processes import SimulatedRanks

    if reason := shim.why_unavailable():
        pytest.skip(reason)
    with SimulatedRanks() as pool:
        yield pool


@pytest.fixture(scope="session")
def s3():
    """A bucket on a real S3 server on loopback. Processes started later find it through the environment."""
    import boto3

    from rayrec.storage import Location
    from tests.helpers import free_port, listens, wait_for

    port = free_port()
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}",
        AWS_ACCESS_KEY_ID="testing",
        AWS_SECRET_ACCESS_KEY=S3_SECRET,
        AWS_DEFAULT_REGION="us-east-1",
        NO_PROXY="127.0.0.1",
    )
    serve = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(serve, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_for(lambda: listens(port))
            boto3.client("s3").create_bucket(Bucket="rayrec")
            yield Location.of("s3://rayrec")
        finally:
            server.kill()


@pytest.fixture(scope="session")
def s3_logs(s3, logs):
    for file in logs.rglob("*.tsv"):
        (s3 / f"logs/{file.relative_to(logs)}").write(file.read_bytes())
    return s3 / "logs"
