"""Keeping a pool of readers in step with the cluster while it reads."""

import threading
import time
from collections import deque
from uuid import uuid4

import ray

from rayrec.cluster import ray_compat
from rayrec.cluster.nodes import live_nodes
from rayrec.cluster.read_window import ReadWindow
from rayrec.cluster.reader_sizing import SizingRule

LOOK_SECONDS = 1.0
_LOOKS_BEFORE_ASKING = 10  # readers must be lacking at half of these, since they always are when an epoch begins
_LOOKS_BEFORE_RELEASE = 20
_REQUEST_SECONDS = 300  # a request outlasts the start of a node, but not for long the process that made it


class ClusterFollower:
    """Sizes a window anew as nodes come and go, and tells an autoscaler when its readers cannot keep up."""

    def __init__(self, window: ReadWindow, rule: SizingRule) -> None:
        self._window = window
        self._rule = rule
        self._name = f"rayrec-readers-{uuid4().hex}"
        self._lock = threading.Lock()
        self._looked_at = time.monotonic()
        self._lacked_readers: deque[bool] = deque(maxlen=_LOOKS_BEFORE_ASKING)
        self._has_asked = False
        self._is_closed = False
        self._num_handed_over = 0
        self._stalled_looks = 0

    def look_if_due(self) -> None:
        with self._lock:
            if self._is_closed or time.monotonic() - self._looked_at < LOOK_SECONDS:
                return
            self._looked_at = time.monotonic()
            nodes = live_nodes()
            self._window.resize(self._rule(nodes))
            self._ask_if_lacking()
            self._make_room_for_head(len(nodes))

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._has_asked:
                ray_compat.request_cpus(self._name, 0, _REQUEST_SECONDS)

    def _ask_if_lacking(self) -> None:
        self._lacked_readers.append(self._window.lacks_readers())
        cpus = self._window.size.cpus_to_ask_for
        if cpus and 2 * sum(self._lacked_readers) >= _LOOKS_BEFORE_ASKING:
            ray_compat.request_cpus(self._name, cpus, _REQUEST_SECONDS)
            self._has_asked = True
            self._lacked_readers.clear()

    def _make_room_for_head(self, num_nodes: int) -> None:
        """Held followers keep their CPUs. After the loss of a node, or beside other jobs, the head may be left none."""
        window = self._window
        is_stalled = window.consumer_waits and window.num_handed_over == self._num_handed_over
        self._num_handed_over = window.num_handed_over
        self._stalled_looks = self._stalled_looks + 1 if is_stalled else 0
        if self._stalled_looks < _LOOKS_BEFORE_RELEASE:
            return
        # With this much free, some node has room for the head, which is then only slow.
        if ray.available_resources().get("CPU", 0) < window.size.cpus * num_nodes:
            window.release_follower()
