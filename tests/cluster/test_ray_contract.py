"""That Ray's private names still behave as rayrec/cluster/ray_compat.py uses them, and that nothing else uses any.

tests/cluster/test_private_ray.py tests what the start of a private cluster comes to: loopback alone, and no request to
another host.
"""

import ast
import inspect
import os
import re
import shlex
import sys
import time
from concurrent.futures import wait
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import ray
from ray._private import services, utils
from ray._private.node import Node
from ray.job_submission import JobStatus, JobSubmissionClient
from ray.train import RunConfig, ScalingConfig
from ray.train.v2._internal import constants as train_constants
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from rayrec import UserError
from rayrec.cluster import ray_compat
from rayrec.cluster.background import in_background
from rayrec.cluster.connection import connected
from rayrec.cluster.coordinator import Coordinator
from rayrec.cluster.environment import environment_variables
from rayrec.cluster.pipeline import ReaderPool, fetch
from rayrec.cluster.reader_sizing import FixedReaders
from rayrec.cluster.train_backend import SelfJoiningBackend
from rayrec.storage import Location
from tests.helpers import ROOT, wait_for

ALL_NAMES = [(library, name) for library, names in ray_compat.PRIVATE_NAMES.items() for name in names]
COMPAT = Path(ray_compat.__file__)


def is_private(name):
    return any(part.startswith("_") and not part.endswith("__") for part in name.split("."))


def private_uses(source):
    """The private names that a module which imports Ray imports from it, or reads or overrides on another object."""
    nodes = list(ast.walk(ast.parse(source)))
    imports = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imports += [
        f"{node.module}.{each.name}" for node in nodes if isinstance(node, ast.ImportFrom) for each in node.names
    ]
    from_ray = [name for name in imports if name.partition(".")[0] == "ray"]
    if not from_ray:
        return set()
    attributes = [node for node in nodes if isinstance(node, ast.Attribute) and is_private(node.attr)]
    on_self = [node for node in attributes if ast.unparse(node.value) == "self"]
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    methods = {node.name for node in functions if is_private(node.name)}
    defined = methods | {node.attr for node in on_self if isinstance(node.ctx, ast.Store)}
    called = {node.attr for node in on_self} | {node.id for node in nodes if isinstance(node, ast.Name)}
    uses = set(filter(is_private, from_ray))
    uses |= {node.attr for node in attributes if node not in on_self or node.attr not in defined}
    return uses | (methods - called)  # a private method that its own module never calls is an override


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("from ray._private import node", "ray._private.node"),
        ("import ray.data._internal.plan", "ray.data._internal.plan"),
        ("ray._private.worker", "_private"),
        ("dataset._plan", "_plan"),
        ("class Mine(Theirs):\n def judge(self): return self._brackets", "_brackets"),
        ("class Mine(Theirs):\n def _create(self): pass", "_create"),
    ],
)
def test_the_search_for_private_names_finds_each_kind(code, name):
    assert private_uses(f"import ray\n{code}") == {name}


def test_no_other_module_touches_a_private_name_or_a_mock():
    for path in [*COMPAT.parents[1].rglob("*.py"), *ROOT.glob("jobs/*.py")]:
        source = path.read_text()
        assert not re.search(r"^\s*(from|import) (unittest|mock)\b", source, re.MULTILINE), path
        if path != COMPAT and re.search(r"\bray\b", source):
            assert private_uses(source) == set(), path


def test_the_check_at_the_start_covers_every_private_name_in_use():
    listed = [f"{name.replace(':', '.')}." for _, name in ALL_NAMES]
    uses = private_uses(COMPAT.read_text())
    assert len(uses) > 10
    assert [use for use in uses if not any(f"{use}." in name for name in listed)] == []
    ray_compat.check_private_names(*ray_compat.PRIVATE_NAMES)


@pytest.mark.parametrize(("library", "name"), ALL_NAMES)
def test_a_renamed_name_is_refused_with_the_version_of_ray(monkeypatch, library, name):
    monkeypatch.setitem(ray_compat.PRIVATE_NAMES, library, (f"{name}_renamed",))
    with pytest.raises(UserError, match=re.escape(f"Ray {ray.__version__}, which lacks {name.replace(':', '.')}_")):
        ray_compat.check_private_names(library)


def test_a_missing_name_is_refused_before_any_cluster_starts(monkeypatch):
    monkeypatch.delattr(Node, "start_api_server")
    monkeypatch.setattr(ray, "init", lambda **options: pytest.fail("Ray was started"))
    with pytest.raises(UserError, match=r"lacks ray\._private\.node\.Node\.start_api_server"), connected("local"):
        pass


def test_the_manual_gives_a_command_for_each_tested_release():
    assert f"for release in {' '.join(ray_compat.TESTED_RELEASES)};" in (ROOT / "docs" / "clusters.md").read_text()


def test_the_environment_is_restored_whole(monkeypatch):
    monkeypatch.setenv("RAYREC_KEPT", "before")
    before = dict(os.environ)
    with environment_variables({"RAYREC_KEPT": "inside", "RAYREC_NEW": "1"}):
        assert os.environ["RAYREC_KEPT"] == "inside"
        os.environ["RAYREC_SET_BY_RAY"] = "1"
    assert dict(os.environ) == before


def test_the_node_address_is_loopback_even_if_ray_was_imported_without_the_variable(monkeypatch):
    monkeypatch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr("ray._private.worker._global_node", None)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda address: "the network's")
    with ray_compat.loopback_node_address():
        assert ray.util.get_node_ip_address() == "127.0.0.1"
    assert ray.util.get_node_ip_address() == "the network's"


def test_a_head_starts_its_api_server_and_monitor_through_the_methods_that_are_replaced():
    callers = inspect.getsource(Node.start_head_processes)
    assert ("self.start_api_server(" in callers, "self.start_monitor(" in callers) == (True, True)
    before = dict(vars(Node))
    with ray_compat.without_api_server():
        assert (Node.start_api_server(None, include_dashboard=False), Node.start_monitor(None)) == (None, None)
    assert dict(vars(Node)) == before


def test_the_address_that_ray_start_records_is_read(monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    (tmp_path / "ray").mkdir()
    assert ray_compat.address_from_ray_start() is None
    utils.write_ray_address("127.0.0.1:1234")
    assert ray_compat.address_from_ray_start() == "127.0.0.1:1234"


@pytest.mark.parametrize("config", ["cluster.yaml", None])
def test_an_autoscaler_is_known_by_the_command_that_ray_starts_it_with(monkeypatch, tmp_path, config):
    monkeypatch.setattr(services, "start_ray_process", lambda command, *args, **options: command)
    command = services.start_monitor("127.0.0.1:1234", str(tmp_path), autoscaling_config=config)
    assert ray_compat.is_autoscaler_command(command, "127.0.0.1:1234") == bool(config)
    assert not ray_compat.is_autoscaler_command(command, "127.0.0.1:123")


def test_ray_train_knows_the_variables_that_are_set_for_it():
    assert ray_compat.TRAIN_ENVIRONMENT.keys() <= set(train_constants.ENV_VARS_TO_PROPAGATE)


@pytest.mark.parametrize(
    ("private", "dropped"),
    [(False, {"DatasetsCallback"}), (True, {"DatasetsCallback", "PlacementGroupCleanerCallback"})],
)
def test_a_lean_trainer_drops_just_the_unused_callbacks(tmp_path, private, dropped):
    def callbacks(trainer_class):
        built = trainer_class(lambda: None, run_config=RunConfig(storage_path=str(tmp_path)))
        return {type(callback).__name__ for callback in built._create_default_callbacks()}

    lean = ray_compat.lean_trainer_class(DataParallelTrainer, private)
    assert callbacks(DataParallelTrainer) - callbacks(lean) == dropped
    assert "self._create_default_callbacks()" in inspect.getsource(DataParallelTrainer.fit)


@pytest.mark.ray
def test_what_a_worker_prints_goes_to_the_log_and_not_to_the_terminal(cluster, tmp_path, capfd):
    log = tmp_path / "ray.log"
    with connected(cluster.address, Location.of(log)):
        ray.get(ray.remote(num_cpus=0)(lambda: print("from a worker", flush=True)).remote())
        wait_for(lambda: "from a worker" in log.read_text(), 30)
    assert "from a worker" not in "".join(capfd.readouterr())


@pytest.mark.ray
def test_a_long_task_waits_for_a_slow_consumer_and_ends_with_it(cluster, tmp_path):
    """One task that could yield 2 GB, as a long compressed file does."""
    block_bytes, progress = 2**20, tmp_path / "progress"

    def long_task():
        for number in range(2000):
            with open(progress, "a") as file:
                file.write("x")
            yield np.full(block_bytes // 8, number)

    with connected(cluster.address):
        references = ReaderPool(FixedReaders(1, cpus=1), block_bytes).run([partial(long_task)])
        ahead = []
        for taken in range(12):
            assert fetch(next(references))[-1] == taken
            time.sleep(1 if taken % 6 == 5 else 0.05)  # both a slow step and a stall
            ahead.append(progress.stat().st_size - taken)
        assert max(ahead) <= 12, ahead
        references.close()
        wait_for(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"], 30)
    assert progress.stat().st_size < 2000


def reservations():
    return {name for name, group in ray.util.placement_group_table().items() if group["state"] != "REMOVED"}


@pytest.mark.ray
def test_ray_train_is_aborted_through_its_controller_and_frees_what_it_reserved(cluster, tmp_path):
    started = tmp_path / "started"
    with connected(cluster.address):
        before = reservations()
        coordinator = ray.remote(num_cpus=0)(Coordinator).remote({}, None)
        lean = ray_compat.lean_trainer_class(DataParallelTrainer, False)(
            lambda: started.touch() or time.sleep(600),
            backend_config=SelfJoiningBackend(),
            scaling_config=ScalingConfig(num_workers=1, resources_per_worker={"slot": 1}),
            run_config=RunConfig(storage_path=str(tmp_path), callbacks=ray_compat.controller_callbacks(coordinator)),
        )
        fitting = in_background(lean.fit)
        wait_for(started.exists)
        assert reservations() - before
        ray_compat.abort_training(ray.get(coordinator.finish.remote()))
        assert wait([fitting], 60).done
        wait_for(lambda: reservations() <= before, 30)


@pytest.mark.ray
def test_the_relative_outputs_of_a_job_leave_the_folder_that_ray_deletes(cluster, tmp_path):
    """rayrec/storage.py knows that folder by its path, since `ray job submit -- rayrec train` cannot tell it."""
    (tmp_path / "where.py").write_text("from rayrec.storage import absolute_output\nprint(absolute_output('runs/a'))")
    client = JobSubmissionClient(cluster.jobs_api)
    job = client.submit_job(
        entrypoint=shlex.join([sys.executable, "where.py"]), runtime_env={"working_dir": str(tmp_path)}
    )
    wait_for(lambda: time.sleep(0.2) or client.get_job_status(job).is_terminal())
    assert client.get_job_status(job) == JobStatus.SUCCEEDED
    assert str(Path.home() / "rayrec" / "runs" / "a") in client.get_job_logs(job).splitlines()
