"""Digests of a user's Python code that ignore its comments, its formatting and where it lies."""

import ast
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import xxhash

Sources = dict[Path, str]
"""A digest for each file."""


def own_sources(file: Path) -> Sources:
    """The digests of `file` and of what it imports, directly or not, from its own package or from uninstalled code."""
    sources: Sources = {}
    pending = [file.resolve()]
    while pending:
        if (path := pending.pop()) in sources:
            continue
        content = path.read_bytes()
        try:
            tree = ast.parse(content)
        except (SyntaxError, ValueError):  # running the file will report it
            sources[path] = xxhash.xxh3_64_hexdigest(content)
            continue
        sources[path] = xxhash.xxh3_64_hexdigest(_spelled_out(tree).encode(errors="backslashreplace"))
        pending += _imported_files(tree, path)
    return sources


def digest_of(sources: Mapping[Path, str]) -> str:
    """One short name for all of `sources`. It starts with a letter, so that YAML never reads it as a number."""
    return "c" + xxhash.xxh3_64_hexdigest(" ".join(sorted(sources.values())).encode())[:11]


def file_of_module(name: str, folders: list[str] | None = None) -> Path | None:
    """The Python file that importing `name` would run, found without running anything."""
    folders = [*sys.path, str(Path.cwd())] if folders is None else folders
    origin = None
    for part in name.split("."):
        if not (spec := PathFinder.find_spec(part, folders)):
            return None
        origin = spec.origin
        # A package without __init__.py has no origin, and its folders are simply those of that name.
        namespace_folders = [f"{folder}/{part}" for folder in folders]
        folders = list(spec.submodule_search_locations or ()) if origin else namespace_folders
    return Path(origin).resolve() if origin and origin.endswith(".py") else None


def _spelled_out(node: Any) -> str:
    """A syntax tree as text. Unlike `ast.dump`, it leaves out docstrings and the empty fields that Python versions
    add.
    """
    if isinstance(node, list):
        return f"[{','.join(_spelled_out(item) for item in node if not _is_docstring(item))}]"
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = (f"{name}={_spelled_out(value)}" for name, value in ast.iter_fields(node) if value not in (None, []))
    return f"{type(node).__name__}({','.join(fields)})"


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)


def _imported_files(tree: ast.AST, importer: Path) -> Iterator[Path]:
    """The files that the import statements in `tree` name, except those of other installed packages."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
            level = 0
        elif isinstance(node, ast.ImportFrom):
            # In `from a import b`, b may be a module too.
            package = [node.module] if node.module else []
            names = [*package, *(".".join([*package, alias.name]) for alias in node.names)]
            level = node.level
        else:
            continue
        for name in names:
            if level:
                file = file_of_module(name, [str(folder) for folder in importer.parents[level - 1 : level]])
            elif name.partition(".")[0] in ("rayrec", *sys.stdlib_module_names):
                continue
            else:
                file = file_of_module(name)
            if file and _installed_package(file) in (None, _installed_package(importer)):
                yield file


def _installed_package(file: Path) -> Path | None:
    """The entry of site-packages that holds `file`, or None if it is not installed."""
    places = (file, *file.parents)
    return next((place for place in places if place.parent.name in ("site-packages", "dist-packages")), None)
