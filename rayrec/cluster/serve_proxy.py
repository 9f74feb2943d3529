"""Choosing and starting the proxy through which requests reach Ray Serve's replicas."""

import socket
import sys
from typing import NamedTuple

import ray
from ray import serve

from rayrec.cluster import ray_compat
from rayrec.errors import UserError

LOOPBACK = "127.0.0.1"
ALL_INTERFACES = "0.0.0.0"

# Serve reads these when it is imported. Its controller is started with them, and hands them on to all that it starts.
_WITH_PYTHON_PROXY = {
    # By default, Serve gives up on a proxy that a busy machine has not started within 15 seconds.
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
    # A replica has one event loop, since threads would only fight for the interpreter.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "0",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
}
WITH_HAPROXY = _WITH_PYTHON_PROXY | {
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "1",
    "RAY_SERVE_ENABLE_HA_PROXY": "1",
    # This counts each request in Python, which takes about as long as answering it.
    "RAY_SERVE_HAPROXY_METRICS_ENABLED": "0",
    # Errors alone, and not a line for each request in the machine's syslog. The # hides the level that Serve appends.
    "RAY_SERVE_HAPROXY_LOG_TARGET": "stderr local0 err #",
    # HAProxy learns within a second that a replica is leaving, and sends a refused request to another.
    "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "2",
}


class Proxy(NamedTuple):
    """Where Serve listens, and with which of its two proxies.

    HAProxy is several times quicker than the proxy in Python. It calls each replica on a port of the replica's own,
    which is opened on the same host as HAProxy's. So it needs all interfaces, or else loopback and one machine.
    """

    host: str
    port: int
    is_haproxy: bool
    only_machine: str | None
    """The address of the cluster's one machine, if it has no others and will get none."""

    @classmethod
    def choose(cls, host: str, port: int) -> "Proxy":
        """The quickest proxy for the connected cluster. A port of 0 stands for any that is free."""
        host = {"localhost": LOOPBACK, "": ALL_INTERFACES}.get(host.lower(), host.strip("[]"))
        machines = {node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}
        only_machine = machines.pop() if len(machines) == 1 and not ray_compat.has_autoscaler() else None
        if only_machine or port == 0:
            port = _free_port(host, port)
        reaches_replicas = host == ALL_INTERFACES or (host == LOOPBACK and only_machine is not None)
        return cls(host, port, reaches_replicas and sys.platform == "linux", only_machine)

    @property
    def url(self) -> str:
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"

    @property
    def is_on_every_node(self) -> bool:
        return self.host in (ALL_INTERFACES, "::") and self.only_machine is None

    @property
    def replica_resources(self) -> dict[str, float]:
        """What keeps replicas off machines that join later, where the proxy could not reach them."""
        return {f"node:{self.only_machine}": 0.001} if self.is_haproxy and self.host == LOOPBACK else {}

    def start_serve(self) -> None:
        variables = WITH_HAPROXY if self.is_haproxy else _WITH_PYTHON_PROXY
        variables = variables | ray_compat.variables_for_serve_on_loopback()
        try:
            serve.start(
                proxy_location="EveryNode" if self.is_on_every_node else "HeadOnly",
                http_options={"host": self.host, "port": self.port},
                logging_config={"enable_access_log": False},
                controller_options={"runtime_env": {"env_vars": variables}},
            )
        except (ray.exceptions.RayError, TimeoutError) as error:
            raise UserError(f"Ray Serve cannot listen at {self.url}: {str(error).strip().splitlines()[-1]}") from None


def _free_port(host: str, port: int) -> int:
    """`port`, or with 0 any port, once it is known to be free on this machine."""
    try:
        with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            return probe.getsockname()[1]
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on port {port} of {host}: {error}. Choose another --port or --host.") from None
