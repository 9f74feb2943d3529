"""Where a run's cache of encoded rows is, and whether the run fills it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from rayrec import plugins
from rayrec.config.schema import Config
from rayrec.data.cache import CachedInput, make_room, mark_used, tidy
from rayrec.data.config import DataConfig
from rayrec.data.source import Source
from rayrec.data.stored_rows import StoredReader
from rayrec.errors import UserError
from rayrec.key_policy import NOT_IN_CACHE_KEY, fields_marked
from rayrec.retries import without_waiting
from rayrec.storage import Location
from rayrec.training.plan import Plan


def input_keys(source: Source) -> list[str]:
    """For each input of the source, a hash of its files and of every setting that shapes its encoded rows."""
    settings = source.config.model_dump(exclude=fields_marked(DataConfig, NOT_IN_CACHE_KEY))
    return source.cache_keys(settings)


def cache_root(config: Config, one_machine: bool) -> Location:
    """The folder of the cache: `cache.dir`, or else one that every node of the run can reach."""
    if config.cache.dir:
        return Location.of(config.cache.dir)
    if one_machine or not config.run.dir:
        return Location.of(Path.home() / ".cache" / "rayrec" / "rows")
    return Location.of(config.run.dir).parent / ".rayrec-cache"


@contextmanager
def caching(plan: Plan, root: Location) -> Iterator[Plan]:
    """Give the plan with the cache attached to its sources, and hold the cache to its size before and after."""
    max_bytes = plan.config.cache.max_gb * 1e9
    sources = _cacheable_sources(plan)
    allowance = _write_allowance(plan, sources, max_bytes)
    attached = dict(plan.sources)
    expected_bytes: dict[Location, float] = {}
    with suppress(OSError, UserError):  # a run never depends on the cache
        existing = root.children() if sources else {}
        if existing:
            tidy(root)
        if allowance and root.is_local:
            Path(root.path).mkdir(mode=0o700, parents=True, exist_ok=True)  # rows are as private as their files
        if allowance or existing:
            for key, source in sources.items():
                cached = {}
                for index, input_key in enumerate(input_keys(source)):
                    folder = root / input_key
                    if allowance or folder in existing:
                        mark_used(folder)
                        opened = source.opened[index]
                        cached[opened.unique_name] = CachedInput(folder, opened.files, allowance)
                        expected_bytes[folder] = source.input_bytes(index) * plan.bytes_per_input_byte[key]
                attached[key] = source.replace(cached=cached)
        if allowance:
            make_room(root, expected_bytes, max_bytes)
    try:
        yield replace(plan, sources=attached)
    finally:
        if allowance:
            with suppress(OSError, UserError), without_waiting():
                make_room(root, dict.fromkeys(expected_bytes, 0), max_bytes)


def _cacheable_sources(plan: Plan) -> dict[str, Source]:
    if not plan.config.cache.use or uses_plugin_code(plan):
        return {}
    # A shuffled copy holds encoded rows already.
    return {key: source for key, source in plan.sources.items() if not isinstance(source.readers[0], StoredReader)}


def _write_allowance(plan: Plan, sources: dict[str, Source], max_bytes: float) -> float:
    """How many bytes may be written to the cache for each byte of input. Zero if this run only reads the cache."""
    has_several_epochs = (plan.config.train.epochs or 1) > 1
    if plan.config.cache.use == "auto" and not has_several_epochs:
        return 0
    encoded_bytes = sum(source.nbytes * plan.bytes_per_input_byte[key] for key, source in sources.items())
    if not 0 < encoded_bytes <= max_bytes:
        return 0
    return max_bytes / sum(source.nbytes for source in sources.values())


def uses_plugin_code(plan: Plan) -> bool:
    """Whether a user's reader, transform or keyless encoder shapes the rows, so that no key shows when they change."""
    return plan.task.inputs.uses_plugin_code() or any(
        source.config.format in plugins.registry.readers or not source.is_cacheable for source in plan.sources.values()
    )
