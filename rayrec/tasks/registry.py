"""A task says how rows are encoded, what the loss is, and how predictions are judged."""

from rayrec.tasks.base import Task
from rayrec.tasks.click.task import ClickTask
from rayrec.tasks.seq2seq.task import Seq2SeqTask
from rayrec.tasks.session.task import SessionTask

TASKS: dict[str, type[Task]] = {"click": ClickTask, "session": SessionTask, "seq2seq": Seq2SeqTask}
