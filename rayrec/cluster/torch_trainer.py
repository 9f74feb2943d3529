"""The TorchTrainer of a run."""

from typing import Any

from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

from rayrec.cluster.resources import Allocation
from rayrec.cluster.train_hooks import NoDatasets, OwnProcessGroup, RegisterController
from rayrec.cluster.worker import run_worker
from rayrec.kernels import THREADING_ENVIRONMENT
from rayrec.training.launch import WorkerJob
from rayrec.training.plan import Plan


def build_trainer(
    job: WorkerJob, plan: Plan, allocation: Allocation, coordinator: Any, scratch: str, private: bool
) -> TorchTrainer:
    cluster = plan.config.cluster
    # Each of these starts a process. Data comes through the coordinator, and a private cluster ends with its run.
    unneeded = {"DatasetsCallback", *["PlacementGroupCleanerCallback"] * private}

    class LeanTrainer(TorchTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            return [each for each in super()._create_default_callbacks() if type(each).__name__ not in unneeded]

    return LeanTrainer(
        lambda: run_worker(job, plan, allocation, coordinator),
        torch_config=OwnProcessGroup(),
        scaling_config=ScalingConfig(
            num_workers=cluster.workers,
            use_gpu=allocation.on_gpu,
            resources_per_worker=allocation.per_worker,
            # Growing goes back to the last checkpoint, so it comes just after a timed one.
            elastic_resize_monitor_interval_s=60 * (plan.config.checkpoint.every_minutes or 10) + 60,
        ),
        run_config=RunConfig(
            storage_path=scratch,
            worker_runtime_env={"env_vars": THREADING_ENVIRONMENT},
            failure_config=FailureConfig(max_failures=cluster.max_failures),
            callbacks=[RegisterController(coordinator), NoDatasets()],
        ),
    )
