"""The TorchTrainer of a run."""

from typing import Any

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

from rayrec.cluster import ray_compat
from rayrec.cluster.resources import Allocation
from rayrec.cluster.train_backend import SelfJoiningBackend
from rayrec.cluster.worker import run_worker
from rayrec.kernels import THREADING_ENVIRONMENT
from rayrec.training.launch import WorkerJob
from rayrec.training.plan import Plan


def build_trainer(
    job: WorkerJob, plan: Plan, allocation: Allocation, coordinator: Any, scratch: str, private: bool
) -> TorchTrainer:
    """A trainer that places the workers, runs `job` on each, and replaces them when one is lost.

    `scratch` is a folder for Ray Train's own files, and `private` says that the cluster ends with this run.
    """
    ray_compat.check_private_names("train")
    cluster = plan.config.cluster
    stored_plan = ray.put(plan)  # so that the workers of a node share its side tables and vocabularies
    return ray_compat.lean_trainer_class(TorchTrainer, private)(
        lambda: run_worker(job, ray.get(stored_plan), allocation, coordinator),
        torch_config=SelfJoiningBackend(),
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
            callbacks=ray_compat.controller_callbacks(coordinator),
        ),
    )
