"""Markers that say, on a config field, when its value may change and what it affects.

    epochs: Annotated[PositiveInt | None, FREE_ON_RESUME] = None

A marker on a section holds for all the keys in it, unless a key has a marker of the same policy itself. A field
without markers gets the cautious treatment: it is fixed for a resumed run, a warm start and a trained model, and it
is part of the cache key. It may be searched. `rayrec.config.keys` answers the questions for a whole config.
"""

from dataclasses import dataclass, replace

from pydantic import BaseModel


@dataclass(frozen=True)
class Marker:
    """A statement that a policy holds for a field, or holds under a condition."""

    policy: str
    holds: bool = True
    unless_set: str | None = None
    """A dotted key. The policy does not hold in a config that sets it."""
    needs_key: str | None = None
    """A dotted key. The policy holds only for tasks that have it."""

    def unless(self, key: str) -> "Marker":
        return replace(self, unless_set=key)

    def for_tasks_with(self, key: str) -> "Marker":
        return replace(self, needs_key=key)


FREE_ON_RESUME = Marker("resume")
"""May differ between the starts of one run, since it changes neither the rows of a batch nor what a step does."""
FREE_ON_WARM_START = Marker("warm start")
"""May differ from the value in `train.init_from`, since it does not define what the weights mean."""
FREE_WHEN_SCORING = Marker("scoring")
"""May be overridden on a trained model."""
NOT_SEARCHABLE = Marker("not searchable")
"""Is the same in all trials of a sweep, since it decides how they are judged, placed or stored."""
SEARCHABLE = replace(NOT_SEARCHABLE, holds=False)
"""Makes an exception within a section that is NOT_SEARCHABLE."""
NOT_IN_CACHE_KEY = Marker("not in the cache key")
"""Is a key of `data` that does not shape the encoded rows of a file."""
INPUT_PATH = Marker("input path")
"""Names files that the run reads."""


def marker_of(section: type[BaseModel], name: str, policy: Marker) -> Marker | None:
    """The marker of `policy` on a field. A subclass that declares a field again keeps the markers of its base.

    A base class may also mark fields that only its subclasses declare, in a class variable `markers_by_name`.
    """
    for base in section.__mro__:
        if not issubclass(base, BaseModel) or name not in base.model_fields:
            continue
        for marker in base.model_fields[name].metadata:
            if isinstance(marker, Marker) and marker.policy == policy.policy:
                return marker
    by_name = getattr(section, "markers_by_name", {}).get(name)
    return by_name if by_name and by_name.policy == policy.policy else None


def fields_marked(section: type[BaseModel], policy: Marker) -> set[str]:
    """The names of the section's own fields that carry `policy` without a condition."""
    return {name for name in section.model_fields if marker_of(section, name, policy) == policy}
