import os
from contextlib import suppress

import psutil
import pytest

from tests.helpers import free_port

# Workers keep off the head node, so that a node of theirs can be killed.
ON_THE_CLUSTER = {"cluster.device": "cpu", "cluster.threads": 1, "cluster.resources_per_worker": {"slot": 1}}
WORKER_NODE = {"num_cpus": 1, "resources": {"slot": 3}}


@pytest.fixture(scope="session")
def cluster(s3):
    """Three nodes, one of which declares GPUs, with a Jobs API. It starts after `s3` to inherit its environment."""
    from ray.cluster_utils import Cluster

    port = free_port()
    quick_to_notice_death = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    head = {"num_cpus": 1, "include_dashboard": True, "dashboard_port": port, "_system_config": quick_to_notice_death}
    nodes = Cluster(initialize_head=True, head_node_args=head)
    try:
        nodes.add_node(num_cpus=1, num_gpus=2, resources={"slot": 3, "accelerator_type:H100": 1})
        nodes.add_node(**WORKER_NODE)
        nodes.jobs_api = f"http://127.0.0.1:{port}"
        yield nodes
    finally:
        nodes.shutdown()


@pytest.fixture
def on_cluster(cluster, settings):
    return settings | ON_THE_CLUSTER


def ray_processes(title):
    found = []
    for process in psutil.Process(os.getpid()).children(recursive=True):
        with suppress(psutil.Error):
            if process.cmdline()[:1] and process.cmdline()[0].startswith(f"ray::{title}"):
                found.append(process)
    return found
