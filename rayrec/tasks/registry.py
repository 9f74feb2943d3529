"""The tasks by name. This is the only module outside a task's folder that may import it.

A task is imported when it is first asked for, so that commands which need no model start without torch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from rayrec import plugins

if TYPE_CHECKING:
    from rayrec.tasks.base import Task
    from rayrec.tasks.inputs import TaskInputs

DEFAULT_TASK = "click"


def _click() -> type[Task]:
    from rayrec.tasks.click.task import ClickTask

    return ClickTask


def _session() -> type[Task]:
    from rayrec.tasks.session.task import SessionTask

    return SessionTask


def _retrieval() -> type[Task]:
    from rayrec.tasks.retrieval.task import RetrievalTask

    return RetrievalTask


def _seq2seq() -> type[Task]:
    from rayrec.tasks.seq2seq.task import Seq2SeqTask

    return Seq2SeqTask


_BUILT_IN: dict[str, Callable[[], type[Task]]] = {
    "click": _click,
    "session": _session,
    "retrieval": _retrieval,
    "seq2seq": _seq2seq,
}


class _Tasks(Mapping[str, "type[Task]"]):
    """The built-in tasks, and after them those of plug-ins."""

    def __getitem__(self, name: str) -> type[Task]:
        return _BUILT_IN[name]() if name in _BUILT_IN else plugins.registry.tasks[name]

    def __iter__(self) -> Iterator[str]:
        return iter(_BUILT_IN | plugins.registry.tasks)

    def __len__(self) -> int:
        return len(_BUILT_IN | plugins.registry.tasks)


TASKS = _Tasks()


def unchecked_inputs(settings: Mapping[str, Any]) -> TaskInputs | None:
    """The inputs of a config that is known to be valid, without importing torch. None if they depend on the model."""
    if settings.get("task", DEFAULT_TASK) != "click":
        return None
    from rayrec.tasks.click.inputs import ClickInputs
    from rayrec.tasks.features.config import ClickFeatures

    return ClickInputs(ClickFeatures(**settings.get("features", {})), fitted_state={}, weighted_metrics=True)
