"""Every use of a name that Ray keeps private, each with the reason why the public way does not serve.

`check_private_names` fails at the start of a command if this Ray lacks one of them, and
tests/cluster/test_ray_contract.py tests that each still behaves as it is used here.

Ray Data and Ray Train are imported inside the functions that need them. Each takes about a second to import, and Ray
Train's controller, which loads this module, should not wait for more than it uses.
"""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import import_module
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

import psutil
import ray

from rayrec.errors import UserError
from rayrec.retries import relay

TESTED_RELEASES = ("2.59", "2.60", "2.61")

Library = Literal["core", "data", "train"]

PRIVATE_NAMES: dict[Library, tuple[str, ...]] = {
    "core": (
        "ray._private.node:Node.start_api_server",
        "ray._private.node:Node.start_monitor",
        "ray._private.ray_constants:ENABLE_RAY_CLUSTER",
        "ray._private.ray_logging:global_worker_stdstream_dispatcher.add_handler",
        "ray._private.ray_logging:global_worker_stdstream_dispatcher.remove_handler",
        "ray._private.utils:read_ray_address",
    ),
    "data": (
        "ray.data:Dataset._execute_to_iterator",
        "ray.data:DataContext.custom_execution_callback_classes",
        "ray.data._internal.execution.execution_callback:ExecutionCallback.on_execution_step",
        "ray.data._internal.execution.interfaces:RefBundle.blocks",
        "ray.data._internal.execution.interfaces.op_runtime_metrics:OpRuntimeMetrics.num_external_outqueue_bytes",
        "ray.data._internal.execution.streaming_executor:StreamingExecutor._output_node",
        "ray.data._internal.execution.streaming_executor:StreamingExecutor._shutdown",
        "ray.data._internal.execution.streaming_executor:StreamingExecutor.shutdown",
        "ray.data._internal.execution.streaming_executor_state:OpBufferQueue.has_next",
        "ray.data._internal.execution.streaming_executor_state:OpState.output_queue",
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
    # An attribute of instances is not on their class, but its constructor names it.
    constructor = getattr(getattr(owner, "__init__", None), "__code__", None)
    return constructor is not None and attribute in constructor.co_names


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


class _Consumer(NamedTuple):
    """What the scheduler of an execution knows of the code that takes its output."""

    took_block: threading.Event
    max_waiting_bytes: float


_consumers: WeakKeyDictionary[Any, _Consumer] = WeakKeyDictionary()  # by Ray Data's executor


def add_scheduler_pause(context: Any) -> None:
    """Make the scheduler of the DataContext's executions wait while their output is full.

    Left alone it polls without pause, which takes half a core from training. Each poll also lets a running task pass
    one more block, whatever the resource limits say, so a long compressed file would fill the object store.
    """
    context.custom_execution_callback_classes = [*context.custom_execution_callback_classes, _pause_callback()]


@cache
def _pause_callback() -> type:
    from ray.data._internal.execution.execution_callback import ExecutionCallback

    class PauseWhileOutputIsFull(ExecutionCallback):
        def on_execution_step(self, executor: Any) -> None:
            _wait_for_consumer(executor)

    return PauseWhileOutputIsFull


def _wait_for_consumer(executor: Any) -> None:
    """Block the scheduler's thread until its output has room, or its execution is shut down."""
    consumer = _consumers.get(executor)
    if consumer is None:  # the first block has yet to arrive
        return
    operator, state = executor._output_node
    while state.output_queue.has_next(None) and not executor._shutdown:
        consumer.took_block.wait(0.5)
        consumer.took_block.clear()
        if operator.metrics.num_external_outqueue_bytes < consumer.max_waiting_bytes:
            return


def block_references(dataset: Any, max_waiting_bytes: float) -> Generator[ray.ObjectRef, None, None]:
    """Execute a Dataset, and yield a reference to each block that has rows. Closing the generator ends the execution.

    The public `iter_internal_ref_bundles` drops the executor, so an execution could be neither ended nor paused.
    `max_waiting_bytes` holds if the dataset's context went through `add_scheduler_pause`.
    """
    bundles, _, executor = dataset._execute_to_iterator()
    consumer = _consumers[executor] = _Consumer(threading.Event(), max_waiting_bytes)
    try:
        for bundle in bundles:
            consumer.took_block.set()
            yield from (block.ref for block in bundle.blocks if block.metadata.num_rows)
    finally:
        consumer.took_block.set()
        executor.shutdown(force=False)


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
