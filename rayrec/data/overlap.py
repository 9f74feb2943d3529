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
    """The sources with no validation or test file left in training, and the files that were taken out."""
    kept_sources = dict(sources)
    if data.overlap == "allow":
        return kept_sources, []
    scored_by = {file_identity(file): "data.held_back" for file in _held_back_files(data)}
    for source in sources.values():
        if not _reads_training_files(source):
            scored_by |= dict.fromkeys(map(file_identity, source.files), _config_key(source))
    left_out = []
    for key, source in sources.items():
        if not _reads_training_files(source):
            continue
        dropped = [file for file in source.files if file_identity(file) in scored_by]
        if not dropped:
            continue
        unwanted = set(dropped)
        kept_sources[key] = source.with_inputs(
            [opened for opened in source.opened if unwanted.isdisjoint(opened.files)]
        )
        if not kept_sources[key].nbytes:
            raise UserError(
                f"{_config_key(source)} has no rows besides those of files that are scored: {dropped[0]} is also in "
                f"{scored_by[file_identity(dropped[0])]}. {_ADVICE}"
            )
        left_out += dropped
    _check_held_out_parts([source for source in kept_sources.values() if source.role == "train"])
    return kept_sources, list(dict.fromkeys(left_out))


def _reads_training_files(source: Source) -> bool:
    """Whether it trains, or is a held-out part: both sides must read the same files for their draws to match."""
    return source.role == "train" or source.selection.held_out


def _held_back_files(data: DataConfig) -> list[InputFile]:
    """The files of `data.held_back`."""
    files = []
    for name in data.held_back or ():
        if name.startswith(SYNTHETIC):
            continue
        location = Location.of(name)
        if name.endswith(".parquet") and (info := location.info()).is_file:  # it may be one file of a table
            files.append(InputFile.of(location, info))
            continue
        # A parallel corpus goes by the common prefix of its files.
        siblings = {} if location.exists() else location.parent.children()
        prefix = f"{location.name}."
        sides = [InputFile.of(file, info) for file, info in siblings.items() if file.name.startswith(prefix)]
        files += sides or find_files(name)
    return files


def _check_held_out_parts(training: list[Source]) -> None:
    """Refuse a mix in which one source trains on rows that another holds out of the same file."""
    for source, other in permutations(training, 2):
        holdout = source.selection.holdout
        if holdout is None:
            continue
        indices = _input_indices(source)
        other_indices = _input_indices(other)
        for file in source.files:
            identity = file_identity(file)
            if identity not in other_indices:
                continue
            index = other_indices[identity]
            # A random part is drawn by a row's place: its file, and the chunk that it falls into.
            has_same_places = indices[identity] == index and _split_sizes(source, index) == _split_sizes(other, index)
            has_same_places &= source.config.where == other.config.where
            if holdout != other.selection.holdout or (holdout.after is None and not has_same_places):
                raise UserError(
                    f"{_config_key(source)} holds out {holdout} of {file}, but {_config_key(other)} would train on "
                    f"those rows. {_ADVICE}"
                )


def _input_indices(source: Source) -> dict[Hashable, int]:
    """By the identity of each file, the index of the input that reads it."""
    return {file_identity(file): index for index, opened in enumerate(source.opened) for file in opened.files}


def _split_sizes(source: Source, index: int) -> list[int]:
    return list(source.opened[index].reader.split_sizes())


def _config_key(source: Source) -> str:
    """The key of the config that names the source's files."""
    return f"data.sources.{source.mix_name}.{source.role}" if source.mix_name else f"data.{source.role}"
