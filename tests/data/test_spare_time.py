"""Making items in the idle class of threads, unless other programs keep the cores busy."""

import os
import threading

import pytest

from rayrec.data import spare_time

pytestmark = pytest.mark.skipif(not hasattr(os, "SCHED_IDLE"), reason="only Linux has an idle class")


def policies(count):
    for _ in range(count):
        yield os.sched_getscheduler(0)
    raise OSError("the end")


def taken(count):
    found = []
    with pytest.raises(OSError, match="the end"):
        found.extend(spare_time.in_spare_time(policies, count=count))
    return found


@pytest.fixture(autouse=True)
def not_known_to_be_busy(monkeypatch):
    monkeypatch.setattr(spare_time, "_busy_until", 0.0)


def test_items_are_made_in_the_idle_class_and_the_caller_keeps_its_own(monkeypatch):
    # As that class may wait long beside other tests, this thread only notes its joining.
    joined = []
    monkeypatch.setattr(os, "sched_setscheduler", lambda _, policy, __: joined.append((threading.get_ident(), policy)))
    monkeypatch.setattr(spare_time, "_PROBE_SECONDS", 60)
    makers = set(spare_time.in_spare_time(lambda: (threading.get_ident() for _ in range(3))))
    assert [(maker, os.SCHED_IDLE) for maker in makers] == joined
    assert threading.get_ident() not in makers
    assert len(taken(3)) == 3


def test_on_busy_cores_the_caller_makes_the_items(monkeypatch):
    core_is_free = threading.Event()
    monkeypatch.setattr(spare_time, "_join_idle_class", core_is_free.wait)
    try:
        assert taken(3) == [os.sched_getscheduler(0)] * 3
    finally:
        core_is_free.set()
