"""Every use of a name that Ray keeps private, each with the reason why the public way does not serve.

`check_private_names` fails at the start of a command if this Ray lacks one of them, and
tests/cluster/test_ray_contract.py tests that each still behaves as it is used here.

Ray Data and Ray Train are imported inside the functions that need them. Each takes about a second to import, and Ray
Train's controller, which loads this module, should not wait for more than it uses.
"""

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from importlib import import_module
from typing import Any, Literal
from uuid import uuid4
from weakref import WeakValueDictionary

import psutil
import ray

from rayrec.cluster.environment import environment_variables
from rayrec.cluster.read_window import ReadWindow
from rayrec.errors import Interrupted, UserError
from rayrec.retries import relay

TESTED_RELEASES = ("2.59", "2.60", "2.61")

Library = Literal["core", "data", "train", "serve"]

PRIVATE_NAMES: dict[Library, tuple[str, ...]] = {
    "core": (
        "ray._private.node:Node.start_api_server",
        "ray._private.node:Node.start_monitor",
        "ray._private.node:Node.start_raylet._ray_params",
        "ray._private.node:Node.start_raylet.setup_worker_path",
        "ray._private.ray_constants:ENABLE_RAY_CLUSTER",
        "ray._private.ray_logging:global_worker_stdstream_dispatcher.add_handler",
        "ray._private.ray_logging:global_worker_stdstream_dispatcher.remove_handler",
        "ray._private.services:_build_python_executable_command_memory_profileable",
        "ray._private.utils:get_dashboard_dependency_error",
        "ray._private.utils:read_ray_address",
        "ray._raylet:Config.initialize",
        "ray._raylet:DASHBOARD_AGENT_LISTEN_PORT_NAME",
        "ray._raylet:METRICS_AGENT_PORT_NAME",
        "ray._raylet:METRICS_EXPORT_PORT_NAME",
        "ray._raylet:persist_port",
    ),
    "data": (
        "ray.data:Dataset._execute_to_iterator",
        "ray.data:DataContext.custom_execution_callback_classes",
        "ray.data._internal.cluster_autoscaler.base_autoscaling_coordinator:ResourceRequestPriority.LOW",
        "ray.data._internal.cluster_autoscaler.base_cluster_autoscaler:ClusterAutoscaler.try_trigger_scaling",
        "ray.data._internal.cluster_autoscaler.default_autoscaling_coordinator:DefaultAutoscalingCoordinator",
        "ray.data._internal.execution.backpressure_policy:ENABLED_BACKPRESSURE_POLICIES_CONFIG_KEY",
        "ray.data._internal.execution.execution_callback:ExecutionCallback.before_execution_starts",
        "ray.data._internal.execution.execution_callback:ExecutionCallback.on_execution_step",
        "ray.data._internal.execution.interfaces:RefBundle.blocks",
        "ray.data._internal.execution.interfaces.physical_operator:DataOpTask.on_data_ready",
        "ray.data._internal.execution.interfaces.physical_operator:DataOpTask.task_index",
        "ray.data._internal.execution.operators.map_operator:MapOperator._ray_remote_args",
        "ray.data._internal.execution.operators.map_operator:MapOperator.can_add_input",
        "ray.data._internal.execution.operators.map_operator:MapOperator.get_active_tasks",
        "ray.data._internal.execution.streaming_executor:StreamingExecutor._data_context",
        "ray.data._internal.execution.streaming_executor:StreamingExecutor._output_node",
        "ray.data._internal.execution.streaming_executor:StreamingExecutor._shutdown",
        "ray.data._internal.execution.streaming_executor:StreamingExecutor.execute._cluster_autoscaler",
        "ray.data._internal.execution.streaming_executor:StreamingExecutor.shutdown",
    ),
    "train": (
        "ray.train.v2.api.data_parallel_trainer:DataParallelTrainer._create_default_callbacks",
        "ray.train.v2._internal.callbacks.datasets:DatasetsCallback",
        "ray.train.v2._internal.callbacks.placement_group_callback:PlacementGroupCleanerCallback",
        "ray.train.v2._internal.execution.callback:ControllerCallback.after_controller_start",
        "ray.train.v2._internal.execution.callback:WorkerGroupCallback.before_init_train_context",
        "ray.train.v2._internal.execution.context:TrainContext.dataset_shard_provider",
        "ray.train.v2._internal.execution.controller.controller:TrainController.abort",
    ),
    "serve": (
        "ray._private.ray_constants:WORKER_PROCESS_SETUP_HOOK_ENV_VAR",
        "ray.serve._private.haproxy:HAPROXY_CONFIG_TEMPLATE",
        "ray.serve._private.replica:add_port_to_grpc_server",
    ),
}
"""What this module relies on, as `module:attribute.attribute`."""


def check_private_names(*libraries: Library) -> None:
    """Refuse a Ray that lacks a name which this module uses in one of `libraries`."""
    for library in libraries:
        for name in PRIVATE_NAMES[library]:
            if not _exists(name):
                raise UserError(
                    f"rayrec cannot run on Ray {ray.__version__}, which lacks {name.replace(':', '.')}. "
                    f"It is tested with Ray {', '.join(TESTED_RELEASES)}: install one of those on every node."
                )


def _exists(name: str) -> bool:
    module, _, path = name.partition(":")
    *owners, attribute = path.split(".")
    try:
        owner = import_module(module)
        for owner_name in owners:
            owner = getattr(owner, owner_name)
    except (ImportError, AttributeError):
        return False
    if hasattr(owner, attribute) or attribute in getattr(owner, "__dataclass_fields__", ()):
        return True
    # An attribute of instances is not on their class, but the constructor, or the method that sets it, names it.
    setter = owner if hasattr(owner, "__code__") else getattr(owner, "__init__", None)
    code = getattr(setter, "__code__", None)
    return code is not None and attribute in code.co_names


# Ray Core


@contextmanager
def _replaced(owner: object, attribute: str, value: object) -> Iterator[None]:
    before = getattr(owner, attribute)
    setattr(owner, attribute, value)
    try:
        yield
    finally:
        setattr(owner, attribute, before)


@contextmanager
def loopback_node_address() -> Iterator[None]:
    """Make 127.0.0.1 the address of a node that this process starts.

    The public way is an environment variable, which Ray reads when it is imported. The user's program may have
    imported it long before.
    """
    from ray._private import ray_constants

    with _replaced(ray_constants, "ENABLE_RAY_CLUSTER", False):
        yield


@contextmanager
def without_api_server() -> Iterator[None]:
    """Keep `ray.init` from starting the API server and the autoscaler's monitor, for which it has no option.

    Even without a dashboard, the API server would ask the cloud metadata addresses where it runs, and post a usage
    report. A private cluster needs neither process.
    """
    from ray._private.node import Node

    with ExitStack() as stack:
        for method in ("start_api_server", "start_monitor"):
            stack.enter_context(_replaced(Node, method, lambda *args, **kwargs: None))
        yield


@contextmanager
def without_dashboard_agent() -> Iterator[None]:
    """Keep `ray.init` from starting the node's dashboard agent, for which it has no option.

    The agent serves only the dashboard and the Jobs API, and the raylet would wait a second for it. The raylet insists
    on some process, so it gets one that waits for it to end.
    """
    from ray._private import services, utils
    from ray._raylet import (  # type: ignore[attr-defined]
        DASHBOARD_AGENT_LISTEN_PORT_NAME,
        METRICS_AGENT_PORT_NAME,
        METRICS_EXPORT_PORT_NAME,
        persist_port,
    )

    command_of = services._build_python_executable_command_memory_profileable

    def idle_if_agent(component: str, *args: Any, **kwargs: Any) -> list[str]:
        if component == "dashboard_agent":
            return [sys.executable, "-S", "-c", "import sys; sys.stdin.read()"]
        return command_of(component, *args, **kwargs)

    def without_ports(node: Any) -> dict[str, str]:
        for name in (METRICS_AGENT_PORT_NAME, METRICS_EXPORT_PORT_NAME, DASHBOARD_AGENT_LISTEN_PORT_NAME):
            persist_port(node.get_session_dir_path(), node.node_id, name, -1)  # as the agent says of an unused port
        return {"RAY_enable_pipe_based_agent_to_parent_health_check": "1"}  # its input then ends with the raylet

    with (
        _replaced(services, "_build_python_executable_command_memory_profileable", idle_if_agent),
        _replaced(utils, "get_dashboard_dependency_error", ImportError),  # it would import all of the dashboard's
        _changing_raylet(without_ports),
    ):
        yield


def starting_workers_with(script: str, variable: str) -> AbstractContextManager[None]:
    """Have the raylet that `ray.init` starts run `script` for each worker. It finds Ray's own script in `variable`.

    The public `py_executable` of a runtime environment is run only by a process that has imported Ray already.
    """

    def with_script(node: Any) -> dict[str, str]:
        own_script = node._ray_params.setup_worker_path
        node._ray_params.setup_worker_path = script
        return {variable: own_script}

    return _changing_raylet(with_script)


def _changing_raylet(change: Callable[[Any], dict[str, str]]) -> AbstractContextManager[None]:
    """Call `change` with a node just before its raylet starts. It returns variables for the raylet."""
    from ray._private.node import Node

    start_raylet = Node.start_raylet

    def start_changed(node: Any, *args: Any, **kwargs: Any) -> None:
        with environment_variables(change(node)):
            start_raylet(node, *args, **kwargs)

    return _replaced(Node, "start_raylet", start_changed)


def can_fork_workers() -> bool:
    """Whether a worker can be forked after Ray's import. Before 2.61, its job's id is read only at that import.

    On other systems than Linux, system libraries do not survive a fork.
    """
    return sys.platform == "linux" and not ray.__version__.startswith(("2.59.", "2.60."))


def reread_environment() -> None:
    """Have Ray's core read its variables again, such as RAY_AUTH_MODE. By itself it does so when it is imported."""
    from ray._raylet import Config  # type: ignore[attr-defined]

    Config.initialize("")


def address_from_ray_start() -> str | None:
    """The address that the last `ray start` on this machine recorded. Its cluster may have ended since.

    `ray.init("auto")` would also join another run's private cluster, and it retries an address that is stale.
    """
    from ray._private.utils import read_ray_address

    return read_ray_address()


def redirect_worker_output(write: Callable[[str], object]) -> None:
    """Hand each line that a worker prints to `write`, and not to the terminal, until Ray is shut down.

    Only the notice of a storage outage is shown too.
    The public `log_to_driver=False` would leave the lines in files on the workers' nodes, which may not outlive a run.
    """
    from ray._private.ray_logging import global_worker_stdstream_dispatcher as dispatcher

    def write_batch(batch: dict[str, Any]) -> None:
        for line in batch.get("lines", []):
            write(f"({batch.get('pid')}) {line}\n")
            relay(line)

    dispatcher.remove_handler("ray_print_logs")
    dispatcher.add_handler("ray_print_logs", write_batch)


def has_autoscaler() -> bool:
    """Whether the cluster shows traces of an autoscaler, which publishes neither that it runs nor its limits."""
    if any("ray.io/node-group" in node["Labels"] for node in ray.nodes()):
        return True
    gcs_address = ray.get_runtime_context().gcs_address
    commands = (process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"]))
    return any(is_autoscaler_command(command, gcs_address) for command in commands)


def is_autoscaler_command(command: list[str], gcs_address: str) -> bool:
    """Whether a process with this command line is the cluster launcher's autoscaler for the given cluster."""
    has_config = any(word.startswith("--autoscaling-config") for word in command)
    return has_config and f"--gcs-address={gcs_address}" in command


# Ray Data


_EXECUTION_KEY = "rayrec.execution"
_PAUSE_SECONDS = 0.5
_PAUSE_SECONDS_WHILE_AWAITED = 0.01  # a result that was handed over reaches the output only in a later step
_executions: WeakValueDictionary[str, "WindowedExecution"] = WeakValueDictionary()


class WindowedExecution:
    """An execution of a Dataset of read tasks, in which a ReadWindow decides what may start and hand over results.

    Ray Data's own limits are fixed when an execution starts, and hold for all its tasks together. With ordered output
    they either stop the tasks behind a slow one or, since each poll lets one more block pass, fill the object store.
    Its scheduler also polls without pause while nothing can be done, which takes half a core from training.
    """

    def __init__(self, window: ReadWindow, numbers: range, results_at_once: int, on_step: Callable[[], None]) -> None:
        """`numbers` are those of its tasks in the window. A task may yield `results_at_once` before it is held."""
        self.numbers = numbers
        self._window = window
        self._results_at_once = results_at_once
        self._on_step = on_step
        self._name = uuid4().hex
        self._next_number = numbers.start
        self._running: dict[int, Any] = {}
        self._executor: Any = None
        self._is_closed = False
        _executions[self._name] = self

    def govern(self, context: Any) -> None:
        """Put the Dataset that will be made under this DataContext in the window's charge."""
        from ray.data._internal.execution.backpressure_policy import ENABLED_BACKPRESSURE_POLICIES_CONFIG_KEY

        context.set_config(ENABLED_BACKPRESSURE_POLICIES_CONFIG_KEY, [])
        context.set_config(_EXECUTION_KEY, self._name)  # a name, since the context is sent to every task
        context.op_resource_reservation_enabled = False
        context.custom_execution_callback_classes = [*context.custom_execution_callback_classes, _window_callback()]

    def start(self, dataset: Any) -> Iterator[ray.ObjectRef | None]:
        """Wait for the first block, and give a reference to each, or None for the empty one of a task without results.

        The public `iter_internal_ref_bundles` would not start before its turn.
        """
        self._dataset = dataset  # its execution ends when it is dropped
        bundles, _, _ = dataset._execute_to_iterator()
        return (block.ref if block.metadata.num_rows else None for bundle in bundles for block in bundle.blocks)

    def close(self) -> None:
        self._is_closed = True
        self._window.wake()
        if self._executor:
            self._executor.shutdown(force=False)

    def attach(self, executor: Any) -> None:
        self._executor = executor
        self._operator, _ = executor._output_node
        self._operator.can_add_input = self._can_start_task
        # Ray Data would ask for nodes by the share of the cluster that it uses, which says nothing of the need here.
        executor._cluster_autoscaler.try_trigger_scaling = lambda: None

    def after_step(self) -> None:
        """Block the scheduler's thread while it has nothing to do."""
        self._follow_tasks()
        self._on_step()
        if self._is_closed and not self._executor._shutdown:
            raise Interrupted("The execution was closed while it started.")
        if self._is_awaited():
            self._window.wait_for(self._has_work, _PAUSE_SECONDS_WHILE_AWAITED)
        else:
            self._window.wait_for(lambda: self._has_work() or self._is_awaited(), _PAUSE_SECONDS)

    def _is_awaited(self) -> bool:
        return self._window.consumer_waits and self._window.head in self.numbers

    def _has_work(self) -> bool:
        is_done = not self._running and self._next_number == self.numbers.stop
        return is_done or self._is_closed or self._may_start() or any(map(self._window.may_hand_over, self._running))

    def _may_start(self) -> bool:
        return self._next_number in self.numbers and self._window.may_start(self._next_number)

    def _can_start_task(self) -> bool:
        self._follow_tasks()
        if self._is_closed or not self._may_start():
            return False
        options = self._operator._ray_remote_args
        options["num_cpus"] = self._window.size.cpus
        options["_generator_backpressure_num_objects"] = 2 * self._results_at_once  # a block and its metadata
        return True

    def _follow_tasks(self) -> None:
        """Tell the window of the tasks that have started or finished."""
        active = {self.numbers.start + task.task_index(): task for task in self._operator.get_active_tasks()}
        while task := active.get(self._next_number):
            task.on_data_ready = partial(self._take_results, self._next_number, task.on_data_ready)
            self._window.started()
            self._running[self._next_number] = task
            self._next_number += 1
        for number in sorted(self._running.keys() - active.keys()):
            del self._running.pop(number).on_data_ready  # or the task would wait for the garbage collector
            self._window.finished(number)

    def _take_results(self, number: int, on_data_ready: Callable[..., int], _max_bytes: None, fetcher: Any) -> int:
        """Take from a task what the window allows. A limit of one byte gives one block."""
        total = 0
        while self._window.may_hand_over(number) and (nbytes := on_data_ready(1, fetcher)):
            self._window.handed_over(number, nbytes)
            total += nbytes
        return total


@cache
def _window_callback() -> type:
    from ray.data._internal.execution.execution_callback import ExecutionCallback

    class FollowWindow(ExecutionCallback):
        def before_execution_starts(self, executor: Any) -> None:
            self.execution = _execution_of(executor)
            self.execution.attach(executor)

        def on_execution_step(self, executor: Any) -> None:
            self.execution.after_step()

    return FollowWindow


def _execution_of(executor: Any) -> WindowedExecution:
    return _executions[executor._data_context.get_config(_EXECUTION_KEY)]


def request_cpus(requester: str, cpus: int, seconds: float) -> None:
    """Ask an autoscaler for CPUs beside those that Ray Train asks for. It replaces the requester's last request.

    The public `request_resources` has one request for the whole cluster, which never expires and which Ray Data and
    Ray Train overwrite.
    """
    from ray.data._internal.cluster_autoscaler.base_autoscaling_coordinator import ResourceRequestPriority
    from ray.data._internal.cluster_autoscaler.default_autoscaling_coordinator import DefaultAutoscalingCoordinator

    bundles = [{"CPU": 1} for _ in range(cpus)]
    DefaultAutoscalingCoordinator(requester).request_resources(bundles, seconds, priority=ResourceRequestPriority.LOW)


# Ray Train

TRAIN_ENVIRONMENT = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "1",  # how soon the controller notices that workers have ended
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # one more process, whose warnings rayrec does not act on
}


def lean_trainer_class(trainer_class: type, private_cluster: bool) -> type:
    """A subclass of a Ray Train trainer without the default callbacks that only start a process which nothing uses.

    Data comes through the coordinator, so no dataset manager is needed. A private cluster ends with its run, so
    nothing need clean up its placement groups. Each of the two costs about a second of CPU while the workers start.
    The trainer must be given `controller_callbacks`.
    """
    from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
    from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback

    unused: tuple[type, ...] = (DatasetsCallback,)
    if private_cluster:
        unused += (PlacementGroupCleanerCallback,)

    class LeanTrainer(trainer_class):
        def _create_default_callbacks(self) -> list[Any]:
            callbacks: Iterable[Any] = super()._create_default_callbacks()
            return [callback for callback in callbacks if not isinstance(callback, unused)]

    return LeanTrainer


def controller_callbacks(coordinator: Any) -> list[Any]:
    """The callbacks for a lean trainer's RunConfig. They hand the controller's actor handle to the coordinator.

    The public UserCallback is first called when workers report, which is too late for a run that never gets any.
    """
    from ray.train.v2._internal.execution.callback import ControllerCallback, WorkerGroupCallback

    class RegisterController(ControllerCallback):
        def after_controller_start(self, train_run_context: Any) -> None:
            coordinator.set_controller.remote(ray.get_runtime_context().current_actor)

    class NoDatasets(WorkerGroupCallback):
        """Fills the one field of a worker's context that the DatasetsCallback would have."""

        def before_init_train_context(self, workers: list[Any]) -> dict[str, list[Any]]:
            return {"dataset_shard_provider": [None] * len(workers)}

    return [RegisterController(), NoDatasets()]


def abort_training(controller: Any) -> None:
    """Have Ray Train end its workers and give back what it reserved. Its only public way is SIGINT in `fit`.

    A controller that waits for room acts on this only once it has got some. It must not be killed instead: its request
    would then be granted to nobody, and be held until the driver disconnects.
    """
    controller.abort.remote()


# Ray Serve


def variables_for_serve_on_loopback() -> dict[str, str]:
    """The environment in which a process of Serve's runs `keep_serve_on_loopback` first.

    The public way is `worker_process_setup_hook`, but Serve's controller accepts only variables.
    """
    from ray._private import ray_constants

    return {ray_constants.WORKER_PROCESS_SETUP_HOOK_ENV_VAR: f"{__name__}.keep_serve_on_loopback"}


def keep_serve_on_loopback() -> None:
    """Move the ports that Serve opens on all interfaces, whatever its host, to 127.0.0.1. It has no option for them.

    They are HAProxy's statistics and metrics, and each replica's gRPC server, which rayrec does not use. HAProxy's
    control socket, which every user of the machine could write to, becomes its owner's alone.
    """
    from ray.serve._private import haproxy, replica

    template = re.sub(r"bind \*?:", "bind 127.0.0.1:", haproxy.HAPROXY_CONFIG_TEMPLATE)
    haproxy.HAPROXY_CONFIG_TEMPLATE = template.replace("mode 666", "mode 600")
    if hasattr(haproxy, "start_metrics_wsgi_server"):  # the releases that guard the metrics with Ray's token
        haproxy.start_metrics_wsgi_server = partial(haproxy.start_metrics_wsgi_server, addr="127.0.0.1")
    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", "127.0.0.1"))
