"""Where a run's cache of encoded rows is, and whether the run fills it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rayrec import plugins
from rayrec.config.schema import Config
from rayrec.data.cache import CachedInput, entry_key, make_room, mark_used, tidy
from rayrec.data.source import Source
from rayrec.data.stored_rows import StoredReader
from rayrec.errors import UserError
from rayrec.storage import Location
from rayrec.training.plan import Plan

# Settings of the `data` section that do not shape a chunk's rows.
_NOT_IN_THE_KEY = {
    *("train", "valid", "test", "held_back", "overlap", "sources", "main"),
    *("shuffle", "max_bad_rows", "sample", "keep_negatives"),
}


def input_keys(source: Source) -> list[str]:
    """For each input of the source, a hash of its files and of every setting that shapes its encoded rows."""
    settings = source.config.model_dump(exclude=_NOT_IN_THE_KEY)
    shaping = entry_key(source.encoder, settings)
    return [entry_key(reader.name, *map(source.strict_fingerprint, files), shaping) for reader, files in source.opened]


def cache_root(config: Config, one_machine: bool) -> Location:
    if config.cache.dir:
        return Location.of(config.cache.dir)
    if one_machine or not config.run.dir:
        return Location.of(Path.home() / ".cache" / "rayrec" / "rows")
    return Location.of(config.run.dir).parent / ".rayrec-cache"


@contextmanager
def caching(plan: Plan, root: Location) -> Iterator[None]:
    """Attach the cache to the plan's sources, and hold it to its size."""
    config, max_bytes = plan.config, plan.config.cache.max_gb * 1e9
    # A key cannot tell when the user's own way of reading has changed.
    use = config.cache.use if not reads_with_own_code(plan) else False
    # A shuffled copy holds encoded rows already.
    sources = {name: each for name, each in plan.sources.items() if not isinstance(each.readers[0], StoredReader)}
    fill = use is True or (use == "auto" and (config.train.epochs or 1) > 1)
    fill = fill and 0 < sum(source.nbytes * plan.encoded_share[name] for name, source in sources.items()) <= max_bytes
    allowance = max_bytes / sum(source.nbytes for source in sources.values()) if fill else 0
    wanted: dict[Location, float] = {}
    with suppress(OSError, UserError):
        held = root.children() if use else {}
        if held:
            tidy(root)
        if fill and root.is_local:
            Path(root.path).mkdir(mode=0o700, parents=True, exist_ok=True)  # rows are as private as their files
        for name, source in sources.items() if fill or held else ():
            for place, ((reader, files), key) in enumerate(zip(source.opened, input_keys(source), strict=True)):
                folder = root / key
                if fill or folder in held:
                    mark_used(folder)
                    source.cached[reader.name] = CachedInput(folder, files, allowance)
                    wanted[folder] = source.input_bytes(place) * plan.encoded_share[name]
        if fill:
            make_room(root, wanted, max_bytes)
    try:
        yield
    finally:
        with suppress(OSError):
            if fill:
                make_room(root, dict.fromkeys(wanted, 0), max_bytes)


def reads_with_own_code(plan: Plan) -> bool:
    own_format = any(source.config.format in plugins.registry.readers for source in plan.sources.values())
    return own_format or plan.task.inputs.reads_with_own_code()
