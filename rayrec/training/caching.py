"""Where a run's cache of encoded rows is, and whether the run fills it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rayrec import plugins
from rayrec.data.cache import CachedInput, entry_key, make_room, mark_used
from rayrec.errors import UserError
from rayrec.storage import Location
from rayrec.training.config import Config
from rayrec.training.plan import Plan

# Settings of the `data` section that do not shape a chunk's rows.
_NOT_IN_THE_KEY = {"train", "valid", "test", "shuffle", "max_bad_rows", "sample", "keep_negatives", "sources", "main"}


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
    use = config.cache.use if not _reads_with_own_code(plan) else False
    fill = use is True or (use == "auto" and (config.train.epochs or 1) > 1)
    fill = fill and sum(source.nbytes * plan.encoded_share[name] for name, source in plan.sources.items()) <= max_bytes
    allowance = max_bytes / sum(source.nbytes for source in plan.sources.values()) if fill else 0
    wanted: dict[Location, float] = {}
    with suppress(OSError, UserError):
        held = root.children() if use else {}
        if fill and root.is_local:
            Path(root.path).mkdir(mode=0o700, parents=True, exist_ok=True)  # rows are as private as their files
        for name, source in plan.sources.items() if fill or held else ():
            settings = source.config.model_dump(exclude=_NOT_IN_THE_KEY)
            for reader, files in source.opened:
                folder = root / entry_key(reader.name, *map(source.strict_fingerprint, files), source.encoder, settings)
                if fill or folder in held:
                    mark_used(folder)
                    source.cached[reader.name] = CachedInput(folder, files, allowance)
                    wanted[folder] = sum(reader.split_sizes()) * plan.encoded_share[name]
        if fill:
            make_room(root, wanted, max_bytes)
    try:
        yield
    finally:
        with suppress(OSError):
            if fill:
                make_room(root, dict.fromkeys(wanted, 0), max_bytes)


def _reads_with_own_code(plan: Plan) -> bool:
    own_format = any(source.config.format in plugins.registry.readers for source in plan.sources.values())
    return own_format or plan.task.reads_with_own_code()
