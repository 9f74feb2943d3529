"""Keeping the files that validate or test a model out of its training."""

from collections.abc import Hashable, Mapping
from itertools import permutations

from rayrec.data.config import SYNTHETIC, DataConfig
from rayrec.data.files import InputFile, find_files
from rayrec.data.source import Source, file_identity
from rayrec.errors import UserError
from rayrec.storage import Location

_ADVICE = "Give each its own files, or set data.overlap=allow to score on rows that were trained on."


def without_scored_files(sources: Mapping[str, Source], data: DataConfig) -> tuple[dict[str, Source], list[InputFile]]:
    """The sources, named as in Plan.inputs, with no validation or test file left in training; and those files."""
    kept_sources, left_out = dict(sources), []
    if data.overlap == "allow":
        return kept_sources, []
    scored = {file_identity(file): "data.held_back" for file in _held_back_files(data)}
    for name, source in sources.items():
        if not _reads_training_files(name, source):
            scored |= dict.fromkeys(map(file_identity, source.files), _setting(name))
    for name, source in sources.items():
        if not _reads_training_files(name, source):
            continue
        dropped = [file for file in source.files if file_identity(file) in scored]
        if not dropped:
            continue
        unwanted = set(dropped)
        kept_sources[name] = source.reading([each for each in source.opened if unwanted.isdisjoint(each.files)])
        if not kept_sources[name].nbytes:
            raise UserError(
                f"{_setting(name)} has no rows besides those of files that are scored: {dropped[0]} is also in "
                f"{scored[file_identity(dropped[0])]}. {_ADVICE}"
            )
        left_out += dropped
    _check_held_out_parts(kept_sources)
    return kept_sources, list(dict.fromkeys(left_out))


def _reads_training_files(name: str, source: Source) -> bool:
    """A held-out part counts too: both sides must read the same files, or their draws would not be complementary."""
    return name.startswith("train") or source.selection.held_out


def _held_back_files(data: DataConfig) -> list[InputFile]:
    files = []
    for name in data.held_back or ():
        if name.startswith(SYNTHETIC):
            continue
        location = Location.of(name)
        # A parallel corpus goes by the common prefix of its files.
        siblings = {} if location.exists() else location.parent.children()
        prefix = f"{location.name}."
        sides = [InputFile.of(file, info) for file, info in siblings.items() if file.name.startswith(prefix)]
        files += sides or find_files(name)
    return files


def _check_held_out_parts(sources: Mapping[str, Source]) -> None:
    """Refuse a mix in which one source trains on rows that another holds out of the same file."""
    training = {name: source for name, source in sources.items() if name.startswith("train/")}
    places: dict[str, dict[Hashable, int]] = {
        name: {file_identity(file): place for place, each in enumerate(source.opened) for file in each.files}
        for name, source in training.items()
    }
    for (name, source), (other_name, other) in permutations(training.items(), 2):
        holdout = source.selection.holdout
        for file in source.files if holdout else ():
            place, other_place = (places[each].get(file_identity(file)) for each in (name, other_name))
            if other_place is None:
                continue
            # A random part is drawn by a row's place: its file, and the chunk that it falls into.
            is_same_part = holdout == other.selection.holdout and (
                (holdout and holdout.after is not None)
                or (place == other_place and _sizes(source, other_place) == _sizes(other, other_place))
            )
            if not is_same_part:
                raise UserError(
                    f"{_setting(name)} holds out {holdout} of {file}, but {_setting(other_name)} would train on "
                    f"those rows. {_ADVICE}"
                )


def _sizes(source: Source, place: int) -> list[int]:
    return list(source.readers[place].split_sizes())


def _setting(name: str) -> str:
    role, _, source = name.partition("/")
    return f"data.sources.{source}.{role}" if source else f"data.{role}"
