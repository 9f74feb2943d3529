"""What Ray Train's controller loads of rayrec. Nothing here imports torch, so the controller starts sooner."""

from dataclasses import dataclass
from typing import Any

import ray
from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.execution.callback import ControllerCallback, WorkerGroupCallback


class _NoSetup(Backend):
    share_cuda_visible_devices = True


@dataclass
class OwnProcessGroup(BackendConfig):
    """Workers form their process group themselves: Ray's rendezvous would listen on every network interface."""

    backend: str = "gloo"

    @property
    def backend_cls(self) -> type[Backend]:
        return _NoSetup


@dataclass
class RegisterController(ControllerCallback):
    """Lets the driver end a run whose workers are still waiting for resources."""

    coordinator: Any

    def after_controller_start(self, train_run_context: Any) -> None:
        self.coordinator.set_controller.remote(ray.get_runtime_context().current_actor)


class NoDatasets(WorkerGroupCallback):
    def before_init_train_context(self, workers: list[Any]) -> dict[str, list[Any]]:
        return {"dataset_shard_provider": [None] * len(workers)}
