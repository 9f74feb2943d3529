"""Encoding rows as examples, from text or from six columns of token ids. `tokens.py` describes the arrays."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rayrec.data.digest import digest
from rayrec.data.rows import LENGTH, Columns, Problem, Purpose, Rows, take_rows
from rayrec.models.seq2seq.config import MAX_TOKENS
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
from rayrec.tasks.seq2seq.features.config import TextFeatures
from rayrec.tasks.seq2seq.features.vocabulary import Vocabulary

# Examples that are token ids have these three columns, each with a mask in which 1 marks a real token.
_MASKS = {"src": "src_padding", "prev_opt": "prev_padding", "target": "tgt_padding"}


@dataclass(frozen=True)
class TextEncoder:
    """Encodes pairs of sentences, or single ones, as the `source` and `decoder` tokens of a model."""

    features: TextFeatures
    vocabulary: Vocabulary | None  # without one, rows are only checked
    purpose: Purpose

    def cache_key(self) -> str:
        return digest(self)

    @property
    def columns(self) -> Columns:
        features = self.features
        source_only = self.purpose == "predict" or features.pretrain
        if features.vocabulary.kind != "ids":
            return dict.fromkeys([features.source] if source_only else [features.source, features.target], "text")
        columns: Columns = {}
        for name in ["src"] if source_only else _MASKS:
            columns[name] = "ids"
            if features.read_masks:
                columns[_MASKS[name]] = "ids"
        return columns

    def encode(self, table: pa.Table) -> tuple[Rows, list[Problem]]:
        rows, problems = self.examples(table)
        if self.purpose == "train" and self.vocabulary and not problems:
            is_left_out = np.any(list(self.left_out(rows).values()), axis=0)
            rows = take_rows(rows, np.flatnonzero(~is_left_out))
        return rows, problems

    def examples(self, table: pa.Table) -> tuple[Rows, list[Problem]]:
        """One example for each row of `table`, including those that training leaves out."""
        read = self._examples_from_ids if self.features.vocabulary.kind == "ids" else self._examples_from_text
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
        """For each reason to leave an example out of training, which of the examples it applies to."""
        features = self.features
        source = rows["source"]
        too_long = ends(source) > features.max_length
        if features.pretrain:
            return {"too_long": too_long, "too_short": source.lengths < max(2, features.masking.min_length)}
        too_long |= ends(rows["decoder"]) > features.max_length
        return {"too_long": too_long, "empty": ~too_long & (is_empty(source) | is_empty(rows["decoder"]))}

    def _examples_from_text(self, table: pa.Table) -> tuple[Rows, list[Problem]]:
        sides = [sentences(table[name], name) for name in self.columns]
        problems = [problem for _, side_problems in sides for problem in side_problems]
        if self.vocabulary is None:
            return {}, problems
        source, *targets = (as_ragged([[*ids, END] for ids in self.vocabulary.encode(text)]) for text, _ in sides)
        rows: Rows = {"source": as_columns(source, source.values, source.positions())}
        for target in targets:
            previous_tokens = np.where(target.positions() == 0, START, np.roll(target.values, 1))
            rows["decoder"] = as_columns(target, previous_tokens, target.positions(), target.values)
            if self.purpose == "evaluate":
                rows["reference"] = as_code_points(sides[1][0])
        return rows, problems

    def _examples_from_ids(self, table: pa.Table) -> tuple[Rows, list[Problem]]:
        assert self.vocabulary
        lists = {}
        problems = []
        for name in self.columns:
            holds_tokens = name in _MASKS
            limit = len(self.vocabulary) if holds_tokens else 2
            hint = " (see features.vocabulary.size)" if holds_tokens else ""
            lists[name], wrong = whole_numbers(table[name], name, limit, hint)
            first = "src" if name.startswith("src") else "prev_opt"
            unequal = np.flatnonzero(lists[name].lengths != lists[first].lengths).tolist()
            problems += wrong + [Problem(row, name, f"it is not as long as {first}") for row in unequal]
        if problems:
            return {}, problems
        is_real = {
            name: lists[mask].values == 1 if self.features.read_masks else lists[name].values != PAD
            for name, mask in _MASKS.items()
            if name in lists
        }
        source = lists["src"]
        rows: Rows = {"source": visible(as_columns(source, source.values, source.positions()), is_real["src"])}
        if (target := lists.get("target")) is not None:
            wanted = np.where(is_real["target"], target.values, NO_TARGET)
            decoder = as_columns(target, lists["prev_opt"].values, target.positions(), wanted)
            rows["decoder"] = only(decoder, is_real["prev_opt"] | is_real["target"])
            if self.purpose == "evaluate":
                written = only(target, is_real["target"] & (target.values != END))
                rows["reference"] = as_code_points([self.vocabulary.decode(ids) for ids in as_lists(written)])
        return rows, problems
