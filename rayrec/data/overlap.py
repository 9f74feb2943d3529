"""Keeping the files that validate or test a model out of its training."""

import os
from collections.abc import Hashable, Mapping
from itertools import permutations

from rayrec.data.config import SYNTHETIC, DataConfig, InputsConfig
from rayrec.data.files import InputFile, find_files
from rayrec.data.source import Source, file_identity
from rayrec.data.tables.names import table_folder
from rayrec.errors import UserError
from rayrec.storage import Location

_ADVICE = "Give each its own files, or set data.overlap=allow to score on rows that were trained on."
_ADVICE_ON_CUTOFFS = "Give both the same after:TIME, or set data.overlap=allow if their filters keep different rows."


def without_scored_files(sources: Mapping[str, Source], data: DataConfig) -> tuple[dict[str, Source], list[InputFile]]:
    """The sources with no validation or test file left in training, and the files that were taken out."""
    kept_sources = dict(sources)
    if data.overlap == "allow":
        return kept_sources, []
    _check_table_versions(data)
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


def _check_table_versions(data: DataConfig) -> None:
    """Refuse to train on one version of a table and score on another.

    Their files do not show which rows they share, since a delete, a merge or a compaction moves rows to new files.
    """
    parts: dict[str, InputsConfig] = {"data": data}
    parts |= {f"data.sources.{name}": source for name, source in data.sources.items()}
    scored = {"data.held_back": data.held_back}
    for key, part in parts.items():
        scored |= {f"{key}.valid": None if part.holdout else part.valid, f"{key}.test": part.test}
    scored_by_folder = {_folder_identity(name): (key, name) for key, names in scored.items() for name in names or ()}
    for key, part in parts.items():
        for name in part.train or ():
            scored_key, scored_name = scored_by_folder.get(_folder_identity(name), ("", name))
            if any(table_folder(one) != Location.of(one) for one in (name, scored_name)) and name != scored_name:
                raise UserError(
                    f"{key}.train and {scored_key} are two versions of one table, {name} and {scored_name}, which "
                    "may hold the same rows in different files. Hold out a part of one version, as with "
                    "data.valid=last:1d, or set data.overlap=allow if they share no rows."
                )


def _folder_identity(name: str) -> Hashable:
    """A value that is equal for all the versions and names of one table."""
    folder = table_folder(name)
    return os.path.realpath(folder.path) if folder.is_local else (folder.root, folder.path.rstrip("/"))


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
            # Two `last:` hold-outs are equal until their cutoffs are found, and are then compared again.
            if holdout != other.selection.holdout or not (holdout.is_by_time or has_same_places):
                advice = _ADVICE_ON_CUTOFFS if holdout.is_latest else _ADVICE
                raise UserError(
                    f"{_config_key(source)} holds out {holdout} of {file}, but {_config_key(other)} would train on "
                    f"those rows. {advice}"
                )


def _input_indices(source: Source) -> dict[Hashable, int]:
    """By the identity of each file, the index of the input that reads it."""
    return {file_identity(file): index for index, opened in enumerate(source.opened) for file in opened.files}


def _split_sizes(source: Source, index: int) -> list[int]:
    return list(source.opened[index].reader.split_sizes())


def _config_key(source: Source) -> str:
    """The key of the config that names the source's files."""
    return f"data.sources.{source.mix_name}.{source.role}" if source.mix_name else f"data.{source.role}"
