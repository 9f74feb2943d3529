"""A user's own tasks, models, losses, metrics, readers and transforms. Code runs only when it is named."""

import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module, invalidate_caches
from importlib.util import cache_from_source
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple, TypeVar

import xxhash

from rayrec.errors import UserError
from rayrec.source_code import Sources, digest_of, file_of_module, own_sources

T = TypeVar("T", bound=Callable[..., Any])
Kind = Literal["task", "model", "loss", "metric", "reader", "transform"]
HINT = " If it is your own, name its file or module in `code`, or with --code for a trained model."


class Transform(NamedTuple):
    """A user's function that makes columns, with the names of the columns that it reads and writes."""

    function: Callable[[Any], dict[str, Any]]
    reads: Sequence[str]
    writes: Sequence[str]


class Loss(NamedTuple):
    """A user's function from a model's outputs and the labels to the loss of each row."""

    function: Callable[[Any, Any], Any]
    label_units: bool


class Metric(NamedTuple):
    """A user's function from the predictions for one label to a number."""

    function: Callable[[Any], float | None]
    higher_is_better: bool
    objective: str | None


@dataclass
class Registry:
    """Plug-ins by kind and name."""

    tasks: dict[str, Any] = field(default_factory=dict)
    models: dict[str, Any] = field(default_factory=dict)
    losses: dict[str, Loss] = field(default_factory=dict)
    metrics: dict[str, Metric] = field(default_factory=dict)
    readers: dict[str, Any] = field(default_factory=dict)
    transforms: dict[str, Transform] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    """The digest of the code that defined each plug-in, by `label`. One from a script or a notebook has none."""

    def update(self, other: "Registry") -> None:
        for kind, entries in vars(other).items():
            getattr(self, kind).update(entries)

    def remove(self, other: "Registry") -> None:
        """Remove the entries of `other`, unless other code has taken their names since."""
        for kind, entries in vars(other).items():
            registered = getattr(self, kind)
            for name in [name for name, entry in entries.items() if registered.get(name) is entry]:
                del registered[name]


@dataclass
class _Execution:
    """A file as this process ran it: the code at that time, with what it imports, and the plug-ins that it defined."""

    sources: Sources
    defined: Registry = field(default_factory=Registry)


registry = Registry()
"""The plug-ins of this process. It travels to workers inside a pickled Config."""
loaded: dict[str, ModuleType] = {}
"""The modules that `load` has run, by the name that the user gave."""
_executions: dict[Path, _Execution] = {}


def label(kind: Kind, name: str) -> str:
    """The name of a plug-in in stored digests and in messages, such as `model gated`."""
    return f"{kind} {name}"


def model(config_type: T) -> T:
    """Register a model, by decorating its config class. The default of the class's `name` is what `model.name` calls
    it.
    """
    if "name" not in config_type.__annotations__:  # with an inherited one, other code would load its weights
        raise UserError(f'{config_type.__name__} needs a name of its own, as in: name: Literal["mine"] = "mine".')
    name = config_type.model_fields["name"].default  # type: ignore[attr-defined]
    _register(Registry(models={name: config_type}), label("model", name), config_type)
    return config_type


def loss(function: Any = None, *, label_units: bool = False) -> Any:
    """Register a function from outputs [rows] and labels [rows] to losses [rows]. `features.loss` takes its name.

    The outputs of a binary label are logits. For a regression both arguments are in standard deviations from the mean
    of training or, with `label_units`, in the label's own units.
    """

    def register(function: T) -> T:
        name = function.__name__
        _register(Registry(losses={name: Loss(function, label_units)}), label("loss", name), function)
        return function

    return register if function is None else register(function)


def metric(*, higher_is_better: bool, objective: Literal["binary", "regression"] | None = None) -> Callable[[T], T]:
    """Register a function from `Predictions` to a number. `features.metrics` takes its name.

    It is measured for each label, or only for those of one `objective`.
    """

    def register(function: T) -> T:
        name = function.__name__
        entry = Metric(function, higher_is_better, objective)
        _register(Registry(metrics={name: entry}), label("metric", name), function)
        return function

    return register


def task(name: str) -> Callable[[T], T]:
    """Register a task, by decorating its Task class. The config's `task` then calls it `name`."""

    def register(task_type: T) -> T:
        _register(Registry(tasks={name: task_type}), label("task", name), task_type)
        return task_type

    return register


def reader(name: str) -> Callable[[T], T]:
    """Register a format, by decorating its Reader class. `data.format` then calls it `name`."""

    def register(reader_type: T) -> T:
        _register(Registry(readers={name: reader_type}), label("reader", name), reader_type)
        return reader_type

    return register


def transform(reads: Sequence[str], writes: Sequence[str]) -> Callable[[T], T]:
    """Register a function from an Arrow table of the columns `reads`, as text, to a dict of the columns `writes`.

    A column that is read as `name[:]` comes as lists of text, under `name`.
    """

    def register(function: T) -> T:
        name = function.__name__
        entry = Transform(function, _names(reads), _names(writes))
        _register(Registry(transforms={name: entry}), label("transform", name), function)
        return function

    return register


def _register(plugin: Registry, plugin_label: str, definition: Any) -> None:
    """Add the one entry of `plugin` to the registry, with the digest of the file that holds its `definition`."""
    registry.digests.pop(plugin_label, None)
    # A script holds much besides its plug-ins, so its digest would say nothing about them.
    file = None if definition.__module__ == "__main__" else _file_of(sys.modules.get(definition.__module__))
    if file and file.is_file():
        sources = own_sources(file)
        if file not in _executions or _executions[file].sources != sources:
            _executions[file] = _Execution(sources)
        plugin.digests[plugin_label] = digest_of(sources)
        _executions[file].defined.update(plugin)
    registry.update(plugin)


def _names(names: Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def is_file(name: str) -> bool:
    """Whether an entry of `code` names a file. Otherwise it names a module."""
    return name.endswith(".py")


def load(names: Iterable[Any] | None) -> None:
    """Run Python files, or import modules: once each, and again whenever their code has been edited."""
    for name in map(str, names or ()):
        name = str(Path(name).resolve()) if is_file(name) else name
        try:
            _load(name)
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"The code {name} cannot be loaded{_line_of(error, name)}: {error!r}") from error


def _load(name: str) -> None:
    invalidate_caches()  # or a file that was written a moment ago may not be found
    file = Path(name) if is_file(name) else _file_of(sys.modules.get(name)) or file_of_module(name)
    if is_file(name) and not Path(name).is_file():
        raise UserError(f"The code {name} does not exist.")
    sources = own_sources(file) if file and file.is_file() else {}
    if _was_edited(sources):
        _forget(sources)
    if name not in loaded:
        loaded[name] = _run_file(Path(name)) if is_file(name) else _import(name)
    if file:
        _executions.setdefault(file, _Execution(sources))
    # Other code may have taken the same names since.
    for path in sorted(sources.keys() & _executions.keys()):
        registry.update(_executions[path].defined)


def _was_edited(sources: Sources) -> bool:
    """Whether any of these files was different when this process ran it."""
    return any(
        execution.sources.get(path, digest) != digest
        for execution in _executions.values()
        for path, digest in sources.items()
    )


def _forget(sources: Sources) -> None:
    """Drop the modules and the plug-ins of these files, so that the next import runs them."""
    for path in sources:
        if execution := _executions.pop(path, None):
            registry.remove(execution.defined)
        with suppress(OSError):  # Python trusts this copy after an edit that keeps the file's size and second
            Path(cache_from_source(str(path))).unlink()
    for name, module in list(sys.modules.items()):
        if name != "__main__" and _file_of(module) in sources:
            del sys.modules[name]
            package, _, attribute = name.rpartition(".")
            if getattr(sys.modules.get(package), attribute, None) is module:
                delattr(sys.modules[package], attribute)
    for name in [name for name, module in loaded.items() if _file_of(module) in sources]:
        del loaded[name]


def _file_of(module: object) -> Path | None:
    # Not getattr, which some lazy modules answer by importing.
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return Path(file).resolve() if isinstance(file, str) and file.endswith(".py") else None


def _line_of(error: Exception, file: str) -> str:
    """The words that name the last line of `file` in the error's traceback, if it has one."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return f", at line {lines[-1]}" if lines else ""


def _import(name: str) -> ModuleType:
    sys.path.append(str(Path.cwd()))  # as `python -m` would have it
    try:
        return import_module(name)
    finally:
        sys.path.pop()


def _run_file(path: Path) -> ModuleType:
    """Run a Python file as a new module."""
    # A name of its own, so that a file called json.py hides nothing.
    module = ModuleType(f"rayrec_code_{xxhash.xxh32_hexdigest(bytes(path))}_{path.stem.replace('.', '_')}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    # From the source itself: cached bytecode can be older than an edit.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module
