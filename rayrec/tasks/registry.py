"""The tasks by name. This is the only module outside a task's folder that may import it."""

from collections import ChainMap

from rayrec import plugins
from rayrec.tasks.base import Task
from rayrec.tasks.click.task import ClickTask
from rayrec.tasks.seq2seq.task import Seq2SeqTask
from rayrec.tasks.session.task import SessionTask

_BUILT_IN: dict[str, type[Task]] = {"click": ClickTask, "session": SessionTask, "seq2seq": Seq2SeqTask}
TASKS = ChainMap(_BUILT_IN, plugins.registry.tasks)
