"""Rows as examples, from text or from the six token-id features. `tokens.py` describes the arrays."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rayrec.data.digest import digest
from rayrec.data.rows import LENGTH, Columns, Problem, Purpose, Rows, take_rows
from rayrec.models.seq2seq.tokens import (
    END,
    NO_TARGET,
    PAD,
    START,
    as_code_points,
    as_columns,
    as_lists,
    as_ragged,
    ends,
    is_empty,
    only,
    visible,
)
from rayrec.tasks.seq2seq.features.cells import sentences, whole_numbers
from rayrec.tasks.seq2seq.features.config import MAX_TOKENS, TextFeatures
from rayrec.tasks.seq2seq.features.vocabulary import Vocabulary

_MASKS = {"src": "src_padding", "prev_opt": "prev_padding", "target": "tgt_padding"}


@dataclass(frozen=True)
class TextEncoder:
    features: TextFeatures
    vocabulary: Vocabulary | None  # without one, rows are only checked
    purpose: Purpose

    def cache_key(self) -> str:
        return digest(self)

    @property
    def columns(self) -> Columns:
        features, source_only = self.features, self.purpose == "predict" or self.features.pretrain
        if features.vocabulary.kind != "ids":
            return dict.fromkeys([features.source] if source_only else [features.source, features.target], "text")
        pairs = list(_MASKS.items())[: 1 if source_only else None]
        return {name: "ids" for pair in pairs for name in pair[: 1 + features.read_masks]}

    def encode(self, table: pa.Table) -> tuple[Rows, list[Problem]]:
        rows, problems = self.examples(table)
        if self.purpose == "train" and self.vocabulary and not problems:
            rows = take_rows(rows, np.flatnonzero(~np.any(list(self.left_out(rows).values()), axis=0)))
        return rows, problems

    def examples(self, table: pa.Table) -> tuple[Rows, list[Problem]]:
        """One for each row."""
        read = self._of_ids if self.features.vocabulary.kind == "ids" else self._of_text
        rows, problems = read(table)
        sides = [rows[side].lengths for side in ("source", "decoder") if side in rows]
        if self.purpose != "train":
            names = ["src", "target"] if self.features.vocabulary.kind == "ids" else self.columns
            for name, lengths in zip(names, sides, strict=False):
                problems += [
                    Problem(row, name, f"it has {lengths[row]:,} tokens, and at most {MAX_TOKENS:,} can be scored")
                    for row in np.flatnonzero(lengths > MAX_TOKENS).tolist()
                ]
        return rows | {LENGTH: sum(sides, np.zeros(len(table), np.int64)).astype(np.int32)}, problems

    def left_out(self, rows: Rows) -> dict[str, np.ndarray]:
        """Which examples are not trained on, by reason."""
        features, source = self.features, rows["source"]
        too_long = ends(source) > features.max_length
        if features.pretrain:
            return {"too_long": too_long, "too_short": source.lengths < max(2, features.masking.min_length)}
        too_long |= ends(rows["decoder"]) > features.max_length
        return {"too_long": too_long, "empty": ~too_long & (is_empty(source) | is_empty(rows["decoder"]))}

    def _of_text(self, table: pa.Table) -> tuple[Rows, list[Problem]]:
        read = [sentences(table[name], name) for name in self.columns]
        problems = [problem for _, found in read for problem in found]
        if self.vocabulary is None:
            return {}, problems
        source, *targets = (as_ragged([[*ids, END] for ids in self.vocabulary.encode(text)]) for text, _ in read)
        rows: Rows = {"source": as_columns(source, source.values, source.positions())}
        for target in targets:
            before = np.where(target.positions() == 0, START, np.roll(target.values, 1))
            rows["decoder"] = as_columns(target, before, target.positions(), target.values)
            if self.purpose == "evaluate":
                rows["reference"] = as_code_points(read[1][0])
        return rows, problems

    def _of_ids(self, table: pa.Table) -> tuple[Rows, list[Problem]]:
        assert self.vocabulary
        found, problems = {}, []
        for name in self.columns:
            limit, hint = (len(self.vocabulary), " (see features.vocabulary.size)") if name in _MASKS else (2, "")
            found[name], wrong = whole_numbers(table[name], name, limit, hint)
            first = "src" if name.startswith("src") else "prev_opt"
            unequal = np.flatnonzero(found[name].lengths != found[first].lengths).tolist()
            problems += wrong + [Problem(row, name, f"it is not as long as {first}") for row in unequal]
        if problems:
            return {}, problems
        real = {
            name: found[mask].values == 1 if self.features.read_masks else found[name].values != PAD
            for name, mask in _MASKS.items()
            if name in found
        }
        source = found["src"]
        rows: Rows = {"source": visible(as_columns(source, source.values, source.positions()), real["src"])}
        if (target := found.get("target")) is not None:
            wanted = np.where(real["target"], target.values, NO_TARGET)
            decoder = as_columns(target, found["prev_opt"].values, target.positions(), wanted)
            rows["decoder"] = only(decoder, real["prev_opt"] | real["target"])
            if self.purpose == "evaluate":
                written = only(target, real["target"] & (target.values != END))
                rows["reference"] = as_code_points([self.vocabulary.decode(ids) for ids in as_lists(written)])
        return rows, problems
