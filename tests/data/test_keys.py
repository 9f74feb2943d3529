"""Cache keys must change with everything that shapes encoded rows, and sources must not change at all."""

import dataclasses
from dataclasses import dataclass, field, fields, replace
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from rayrec.config.loading import load_config
from rayrec.data.columns.time_numbers import PLAIN
from rayrec.data.digest import digest
from rayrec.data.joins.joins import Joins
from rayrec.data.source import Source
from rayrec.storage import Location
from rayrec.tasks.catalogue.vocabulary import Vocabulary
from rayrec.tasks.click.inputs import ClickInputs
from rayrec.tasks.features.encoder import ClickEncoder, ClickFeatures
from rayrec.tasks.seq2seq.features.config import TextFeatures
from rayrec.tasks.seq2seq.features.encoder import TextEncoder
from rayrec.tasks.seq2seq.features.vocabulary import SentencePieces, Words
from rayrec.tasks.session.features.config import SessionFeatures
from rayrec.tasks.session.features.encoder import SessionEncoder
from rayrec.training.caching import caching
from rayrec.training.plan import Plan
from tests.helpers import COLUMNS, SMALL, lines, source, write

ITEMS = Vocabulary(pa.array(["a", "bc"]), np.array([2, 1]), as_integers=False)
SESSIONS = SessionEncoder(SessionFeatures(), ITEMS, "train", causal=False, graphs=False)
TEXT = TextEncoder(TextFeatures(), Words(b"a\nb"), "train")
CLICKS = ClickEncoder(ClickFeatures(), fitted_state={"x": np.array([1, 2])})


def key_of(encoder):
    return encoder.cache_key()


@pytest.mark.parametrize(
    ("value", "key", "others"),
    [
        (
            CLICKS,
            key_of,
            {
                "features": ClickFeatures(spelling="verbatim"),
                "purpose": "evaluate",
                "fitted_state": {"x": np.array([2, 1])},
                "rename": {"label": "clicked"},
                "split_by": "time",
                "exact_dense": True,
                "joins": Joins({}, dict, "canonical"),
                "shown": ("brand",),
                "time_reading": PLAIN,
            },
        ),
        (
            SESSIONS,
            key_of,
            {
                "features": SessionFeatures(max_length=3),
                "vocabulary": Vocabulary.empty(),
                "purpose": "evaluate",
                "causal": True,
                "graphs": True,
            },
        ),
        (
            ITEMS,
            lambda items: replace(SESSIONS, vocabulary=items).cache_key(),
            {"items": pa.array(["ab", "c"]), "clicks": np.array([1, 1]), "as_integers": True, "spellings": {"a": "A"}},
        ),
        (
            TEXT,
            key_of,
            {"features": TextFeatures(max_length=7), "vocabulary": SentencePieces(b"a\nb"), "purpose": "predict"},
        ),
        (TEXT.vocabulary, lambda words: replace(TEXT, vocabulary=words).cache_key(), {"content": b"b\na"}),
    ],
)
def test_every_field_of_an_encoder_or_a_vocabulary_reaches_the_key(value, key, others):
    assert others.keys() == {each.name for each in fields(value)}, "give the new field another value here"
    assert key(replace(value)) == key(value)
    assert (
        len({key(value), *(key(replace(value, **{name: other})) for name, other in others.items())}) == len(others) + 1
    )


def test_a_digest_sees_what_a_repr_leaves_out_and_refuses_what_it_cannot_see():
    @dataclass
    class Hidden:
        values: object = field(repr=False)

    long = np.zeros(5000)
    assert digest(Hidden(long)) != digest(Hidden(np.where(np.arange(5000) == 2500, 1.0, 0)))
    assert digest({"a": 1, "b": 2}) == digest({"b": 2, "a": 1})
    assert len({digest(each) for each in (1, 1.0, True, "1", [1], [[1], []], [[], [1]], None)}) == 8
    with pytest.raises(TypeError, match="function"):
        digest(Hidden(lambda: 0))


def test_a_source_is_changed_only_by_copying(tmp_path):
    original = source(write(tmp_path / "rows.tsv", lines(10)))
    with pytest.raises(dataclasses.FrozenInstanceError):
        original.batch_size = 4
    changed = original.replace(batch_size=4, role="valid", mix_name="web")
    assert (changed.key, changed.groups(0)[0].batch_size, original.groups(0)[0].batch_size) == ("valid/web", 4, 0)
    assert original.fingerprints
    assert original.with_inputs([]).fingerprints == {}


@pytest.mark.parametrize("has_key", [True, False])
def test_only_an_encoder_with_a_key_is_cached(tmp_path, monkeypatch, has_key):
    if not has_key:
        columns, encode = COLUMNS, load_config(SMALL).build_task().inputs.encoder().encode
        keyless = SimpleNamespace(columns=columns, encode=encode)
        monkeypatch.setattr(
            ClickInputs,
            "open_all",
            lambda self, data, seed: {"train": Source(data.train, keyless, data).replace(role="train")},
        )
    path = write(tmp_path / "rows.tsv", lines(10))
    plan = Plan.of(load_config(SMALL, {"data.train": str(path), "cache.use": True}))
    before = plan.sources["train"]
    with caching(plan, Location.of(tmp_path / "cache")) as cached:
        assert bool(cached.sources["train"].cached) == has_key
    assert plan.sources["train"] is before
    assert not before.cached
