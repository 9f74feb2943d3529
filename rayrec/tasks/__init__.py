"""A task says how rows are encoded, what the loss is, and how predictions are judged."""

from rayrec.tasks.base import Task
from rayrec.tasks.click import ClickTask
from rayrec.tasks.session import SessionTask

TASKS: dict[str, type[Task]] = {"click": ClickTask, "session": SessionTask}
