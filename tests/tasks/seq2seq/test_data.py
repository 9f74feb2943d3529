"""Text on its way into examples: inputs, vocabularies, token-id features and masking."""

import json
import re
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rayrec.config.loading import load_config
from rayrec.data.blocks import read_group
from rayrec.data.preparation import run_here
from rayrec.data.ragged import Ragged
from rayrec.data.rows import concat_rows
from rayrec.errors import UserError
from rayrec.models.seq2seq.tokens import END, MASK, START, TARGET, TOKEN, UNKNOWN, as_columns, as_lists, as_ragged
from rayrec.storage import Location
from rayrec.tasks.seq2seq.features.config import MaskingConfig, VocabularyConfig
from rayrec.tasks.seq2seq.features.masking import mask_spans, mask_tokens
from rayrec.tasks.seq2seq.features.vocabulary import learn_vocabulary
from rayrec.training.plan import Plan
from rayrec.training.preparation import prepare
from tests.helpers import write

WORDS = {
    "task": "seq2seq",
    "features": {"source": "en", "target": "de", "vocabulary.kind": "words"},
    "data": {"block_mb": 0.01, "shuffle": False},
}
PAIRS = [(f"the en route , dog {at} barks", f"der Hund de {at} bellt , über <mask>") for at in range(150)]
SOURCES, TARGETS = map(list, zip(*PAIRS, strict=True))


def prepared(tmp_path, name, overrides=None):
    config = load_config(WORDS, {"data.train": str(tmp_path / name)} | (overrides or {}))
    plan = prepare(Plan.of(config), run_here, Location.of(tmp_path / ".prepared"))
    pieces = [piece for group in plan.sources["train"].groups(0) for piece in read_group(group, 1)]
    return plan, concat_rows([piece.rows for piece in pieces])


def texts(plan, side, column):
    return [plan.task.vocabulary.decode(ids[:-1]) for ids in as_lists(Ragged(side.offsets, side.values[:, column]))]


def corpus(prefix, sources=SOURCES, targets=TARGETS, packed="", ending="\n"):
    write(prefix.with_name(f"{prefix.name}.en{packed}"), sources, ending)
    write(prefix.with_name(f"{prefix.name}.de"), targets)


def windows(folder):
    corpus(folder / "a", ["\ufeff" + SOURCES[0], SOURCES[1].replace(" ", " \r"), *SOURCES[2:]], ending="\r\n")
    (folder / "a.de").write_text("\n".join(TARGETS))


def parts(folder):
    corpus(folder / "a" / "1", SOURCES[:100], TARGETS[:100])
    corpus(folder / "a" / "2", [], [])
    corpus(folder / "a" / "3", SOURCES[100:], TARGETS[100:])


LAYOUTS = {
    "prefix": ("a", lambda folder: corpus(folder / "a")),
    "one side named": ("a.en", lambda folder: corpus(folder / "a")),
    "glob": ("a.*", lambda folder: corpus(folder / "a")),
    "one side packed": ("a", lambda folder: corpus(folder / "a", packed=".gz")),
    "windows": ("a", windows),
    "folder": ("a", parts),
    "tabs": ("a.txt", lambda folder: write(folder / "a.txt", map("\t".join, PAIRS))),
    "csv": ("a", lambda folder: write(folder / "a", ["id,DE,en", *(f'1,"{b}","{a}"' for a, b in PAIRS)])),
    "jsonl": ("a", lambda folder: write(folder / "a", [json.dumps({"en": a, "de": b}) for a, b in PAIRS])),
    "parquet": ("a", lambda folder: pq.write_table(pa.table({"de": TARGETS, "en": SOURCES}), folder / "a")),
    "lists": (
        "a",
        lambda folder: pq.write_table(pa.table({"de": [*map(str.split, TARGETS)], "en": SOURCES}), folder / "a"),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_pairs(tmp_path, layout):
    name, make = LAYOUTS[layout]
    make(tmp_path)
    plan, rows = prepared(tmp_path, name)
    assert (texts(plan, rows["source"], TOKEN), texts(plan, rows["decoder"], TARGET)) == (SOURCES, TARGETS)
    first = rows["decoder"][:1].values
    assert first[:, TOKEN].tolist() == [START, *first[:-1, TARGET]] and MASK not in first[:, TARGET]


@pytest.mark.parametrize(
    ("target", "overrides", "message"),
    [
        (b"x\n" * 149, {}, r"a\.en has 150, but .*a\.de has 149"),
        (b"x\n" * 400, {}, r"a\.en has 150, but .*a\.de has 400"),
        (b"x\n" * 120 + b"\xfc\n" * 30, {}, r"a\.en and a\.de, line 121, column de: it is not UTF-8"),
        ("x\n".encode("utf-16") * 150, {}, r"a\.de is not UTF-8"),
        (b"x\r" * 150, {}, "carriage returns"),
        (b"x\n" + b"x" * 300_000 + b"\n" * 149, {}, r"a\.de, line 2: a line may be at most"),
        (b"x\n" * 150, {"features.target": "fr"}, r"has no a\.fr beside it"),
        (b"x\n" * 150, {"features.source": "fr"}, r"only a\.de, a\.en"),
        (b"x\n" * 150, {"features.max_length": 3}, r"Nothing .* \(150 too long\)"),
        (b"x\n" * 150, {"features.vocabulary": {"kind": "sentencepiece", "size": 9}}, r"need features.vocabulary.size"),
    ],
    ids=range(10),
)
def test_faults_are_named(tmp_path, target, overrides, message):
    corpus(tmp_path / "a")
    (tmp_path / "a.de").write_bytes(target)
    with pytest.raises(UserError, match=message):
        prepared(tmp_path, "a", overrides)


def test_what_is_left_out_is_counted(tmp_path):
    corpus(tmp_path / "a", ["a b c", "a b c d", "a", "", "b"], ["x", "x", "x y z z y", "x", " "])
    plan, rows = prepared(tmp_path, "a", {"features.max_length": 4})
    assert (plan.left_out, texts(plan, rows["source"], TOKEN)) == ({"too_long": 2, "empty": 2}, ["a b c"])
    plan, rows = prepared(tmp_path, "a", {"features": {"max_length": 5, "pretrain": True, "masking.min_length": 4}})
    assert (plan.left_out, texts(plan, rows["source"], TOKEN)) == (
        {"too_long": 1, "too_short": 7},
        ["a b c", "a b c d"],
    )
    with pytest.raises(UserError, match="set features.pretrain=true"):
        prepared(tmp_path, "a.de")


def test_vocabularies_keep_the_commonest_and_give_the_text_back():
    words = learn_vocabulary(VocabularyConfig(kind="words", size=7), Counter(["c", "a", "b", "b", "c", "d"]))
    assert words.encode(["b c a", ""]) == [[5, 6, UNKNOWN], []]
    sentences = [*TARGETS, "ﬁn… 日本語 Ünï"]
    pieces = learn_vocabulary(VocabularyConfig(size=70), Counter(" ".join(sentences).split()))
    assert len(pieces) == 70 and pieces.decode(pieces.encode(sentences[-1:])[0]) == sentences[-1]
    assert MASK not in pieces.encode(sentences)[0]


FEATURES = {
    "src": [[7, 4, 4, 2, 0], [4, 4, 0, 0, 0]],
    "src_padding": [[1, 0, 0, 1, 0], [0, 0, 0, 0, 0]],
    "prev_opt": [[0, 4, 8, 0, 0], [1, 6, 0, 0, 0]],
    "prev_padding": [[0, 1, 1, 0, 0], [1, 1, 0, 0, 0]],
    "target": [[0, 8, 9, 0, 0], [6, 2, 0, 0, 0]],
    "tgt_padding": [[0, 1, 1, 0, 0], [1, 1, 0, 0, 0]],
}
IDS = {"features.vocabulary": {"kind": "ids", "size": 10}}


def test_token_id_features_keep_their_positions_and_masks(tmp_path):
    pq.write_table(pa.table(FEATURES), tmp_path / "a")
    _, rows = prepared(tmp_path, "a", IDS)
    assert as_lists(rows["source"]) == [[[7, 0], [END, 3]], [[MASK, 0]]]
    assert as_lists(rows["decoder"]) == [[[MASK, 1, 8], [8, 2, 9]], [[START, 0, 6], [6, 1, END]]]
    _, rows = prepared(tmp_path, "a", IDS | {"features.read_masks": False})
    assert as_lists(rows["source"])[0] == [[7, 0], [MASK, 1], [MASK, 2], [END, 3]]


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("target", [6, 10, 0, 0, 0], "10 is not a whole number from 0 to 9"),
        ("src", [-1, 2, 0, 0, 0], "-1 is not a whole number"),
        ("tgt_padding", [1, 2, 0, 0, 0], "2 is not a whole number from 0 to 1"),
        ("src_padding", [1], "it is not as long as src"),
    ],
)
def test_wrong_token_ids_are_named(tmp_path, column, cell, message):
    pq.write_table(pa.table(FEATURES | {column: [FEATURES[column][0], cell]}), tmp_path / "a")
    with pytest.raises(UserError, match=re.escape(f"row 2, column {column}: {message}")):
        prepared(tmp_path, "a", IDS)
    assert len(prepared(tmp_path, "a", IDS | {"data.max_bad_rows": 1})[1]["source"]) == 1


def sentences_of(lengths):
    ids = as_ragged([range(100 * row + 100, 100 * row + 100 + length) for row, length in enumerate(lengths)])
    return as_columns(ids, ids.values, ids.positions())


@pytest.mark.parametrize("style", ["strict", "loose", "mass"])
def test_masked_spans(style):
    lengths = [*range(2, 60)] * 3
    whole, config = sentences_of(lengths), MaskingConfig(style=style, ratio=0.5)
    masked = mask_spans(whole, config, 50, (1, 0))
    for row, (source, decoder) in enumerate(zip(as_lists(masked["source"]), as_lists(masked["decoder"]), strict=True)):
        before, positions, targets = map(list, zip(*decoder, strict=True))
        first, size = 100 * row + 100, round(lengths[row] / 2)
        span, noisy = positions[-size:], size // 10 * (style == "mass")
        assert positions == list(range(max(span[0] - (style == "loose"), 0), span[0] + size))
        assert targets == [first + at for at in positions]
        assert [each for each in source if each[1] not in span] == [
            [first + at, at] for at in range(lengths[row]) if at not in span
        ]
        inside = Counter(
            token == first + at or (token in range(5, 50) and "random") for token, at in source if at in span
        )
        assert inside == Counter({True: noisy, "random": noisy})
        changed = [token for token, right in zip(before, [MASK, *targets[:-1]], strict=True) if token != right]
        assert sum(token != MASK for token in changed) == noisy and noisy - 1 <= changed.count(MASK) <= noisy

    some = np.array([90, 7, 40])
    alone = mask_spans(whole.take(some), config, 50, (1, 0))
    assert all(as_lists(alone[side]) == as_lists(masked[side].take(some)) for side in alone)
    assert as_lists(mask_spans(whole, config, 50, (1, 1))["decoder"]) != as_lists(masked["decoder"])


def test_the_chances_of_masking():
    whole = sentences_of([6] * 4000)
    decoder = mask_spans(whole, MaskingConfig(style="strict", length=3, whole_sentence=0.2), 50, (0, 0))["decoder"]
    assert np.bincount(decoder.lengths) / 4000 == pytest.approx([0, 0, 0, 0.8, 0, 0, 0.2], abs=0.02)
    starts = decoder.values[decoder.offsets[:-1], 1][decoder.lengths == 3]
    assert np.bincount(starts) / len(starts) == pytest.approx([0.25] * 4, abs=0.025)
    assert mask_tokens(whole, 0.3, (0, 0)).lengths.mean() == pytest.approx(4.2, abs=0.06)


def test_quotes_between_tabs_and_special_spellings_are_text(tmp_path):
    pairs = [('"Go away.', "Geh <unk> weg."), ("foo", "bar"), ('Now."', "Jetzt.")]
    write(tmp_path / "a.tsv", map("\t".join, pairs))
    plan, rows = prepared(tmp_path, "a.tsv", {"features.vocabulary": {"kind": "sentencepiece", "size": 60}})
    sides = (
        as_lists(Ragged(rows[side].offsets, rows[side].values[:, at]))
        for side, at in (("source", TOKEN), ("decoder", TARGET))
    )
    assert [tuple(plan.task.vocabulary.decode(ids[:-1]) for ids in pair) for pair in zip(*sides, strict=True)] == pairs
    assert (
        len(prepared(tmp_path, "a.tsv", {"features.pretrain": True, "features.masking.min_length": 2})[1]["source"])
        == 3
    )
