"""A user's own models, readers and row transforms. Code runs only when the user names it, in a config or a command."""

import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

from rayrec.errors import UserError

T = TypeVar("T", bound=Callable[..., Any])
HINT = " If it is your own, name its file or module in `code`, or with --code for a trained model."


class Transform(NamedTuple):
    function: Callable[[Any], dict[str, Any]]
    reads: Sequence[str]
    writes: Sequence[str]


@dataclass
class Registry:
    models: dict[str, Any] = field(default_factory=dict)
    readers: dict[str, Any] = field(default_factory=dict)
    transforms: dict[str, Transform] = field(default_factory=dict)

    def update(self, other: "Registry") -> None:
        for kind, entries in vars(other).items():
            getattr(self, kind).update(entries)


registry = Registry()
loaded: dict[str, ModuleType] = {}
"""By the name that the user gave."""


def model(config_type: T) -> T:
    """Decorates a model's config class. The default of its `name` is what `model.name` calls it."""
    if "name" not in config_type.__annotations__:  # with an inherited one, other code would load its weights
        raise UserError(f'{config_type.__name__} needs a name of its own, as in: name: Literal["mine"] = "mine".')
    registry.models[config_type.model_fields["name"].default] = config_type  # type: ignore[attr-defined]
    return config_type


def reader(name: str) -> Callable[[T], T]:
    """Decorates a Reader, which `data.format` then calls `name`."""

    def register(reader_type: T) -> T:
        registry.readers[name] = reader_type
        return reader_type

    return register


def transform(reads: Sequence[str], writes: Sequence[str]) -> Callable[[T], T]:
    """Decorates a function from an Arrow table of the `reads`, as text, to a dict of the `writes`, row for row."""

    def register(function: T) -> T:
        registry.transforms[function.__name__] = Transform(function, _names(reads), _names(writes))
        return function

    return register


def _names(names: Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def is_file(name: str) -> bool:
    return name.endswith(".py")


def load(names: Iterable[Any] | None) -> None:
    """Run Python files, or import modules, once each."""
    for name in map(str, names or ()):
        name = str(Path(name).resolve()) if is_file(name) else name
        if name not in loaded:
            try:
                loaded[name] = _run_file(Path(name)) if is_file(name) else _import(name)
            except UserError:
                raise
            except Exception as error:
                raise UserError(f"The code {name} cannot be loaded{_line_of(error, name)}: {error!r}") from error


def _line_of(error: Exception, file: str) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return f", at line {lines[-1]}" if lines else ""


def _import(name: str) -> ModuleType:
    sys.path.append(str(Path.cwd()))  # as `python -m` would have it
    try:
        return import_module(name)
    finally:
        sys.path.pop()


def _run_file(path: Path) -> ModuleType:
    # A name of its own, so that a file called json.py hides nothing.
    spec = spec_from_file_location(f"rayrec_code_{len(loaded)}_{path.stem}", path)
    if not (path.is_file() and spec and spec.loader):
        raise UserError(f"The code {path} does not exist.")
    sys.modules[spec.name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
