import runpy
from typing import Annotated, Literal

import pytest
from torch import nn

from rayrec import UserError, plugins
from rayrec.checkpoints.run_folder import check_same_run
from rayrec.config import keys
from rayrec.config.loading import load_config
from rayrec.config.schema import Config
from rayrec.data.config import DataConfig
from rayrec.key_policy import FREE_ON_RESUME, FREE_WHEN_SCORING, NOT_IN_CACHE_KEY, fields_marked
from rayrec.models.session import SessionModelConfig
from rayrec.settings import Dropout, Settings
from rayrec.storage import Location
from tests.helpers import ROOT

QUESTIONS = {
    "resume": keys.may_change_on_resume,
    "warm": keys.may_change_on_warm_start,
    "scoring": keys.may_change_when_scoring,
    "search": keys.may_be_searched,
    "input": keys.names_input,
}


def answers(config, key):
    return " ".join(name for name, question in QUESTIONS.items() if question(config, key))


@pytest.mark.parametrize(
    ("settings", "key", "expected"),
    [
        ({}, "task", ""),
        ({}, "seed", "warm search"),
        ({}, "embeddings.dim", "search"),
        ({}, "model.dropout", "warm search"),
        ({}, "cluster.workers", "resume warm search"),
        ({}, "cluster.resources_per_worker.memory", "resume warm"),
        ({}, "data", "warm"),
        ({}, "data.train", "warm scoring search input"),
        ({}, "data.held_back", "warm scoring search input"),
        ({}, "data.sources.web.test", "resume warm scoring input"),
        ({}, "data.sources.web.rename.test", "warm scoring search"),
        ({}, "features.constants.origin", "warm scoring search"),
        ({}, "features.fields.user.padding", "warm search"),
        ({}, "eval.batch_size", "resume warm scoring search"),
        ({"eval.max_batches": 2}, "eval.batch_size", "warm scoring search"),
        ({}, "eval.weighted", "warm scoring"),
        ({"task": "session"}, "eval.weighted", "warm"),
        ({"task": "session"}, "features.max_length", "search"),
        ({"task": "seq2seq"}, "features.max_length", "warm search"),
        ({"task": "seq2seq"}, "model.beam_width", "warm scoring search"),
        ({}, "tune.trials", ""),
    ],
)
def test_the_policy_of_a_key(settings, key, expected):
    assert answers(load_config(settings), key) == expected


def test_a_plug_ins_fields_are_fixed_unless_they_are_marked():
    class Decoding(Settings):
        temperature: float = 1

    @plugins.model
    class Mine(SessionModelConfig):
        name: Literal["mine"] = "mine"
        negatives: int = 5
        width: int = 3
        noise: Dropout = 0
        dropout: float = 0
        decoding: Annotated[Decoding | None, FREE_ON_RESUME, FREE_WHEN_SCORING] = None

        def build(self, num_items, max_length):
            return nn.Identity()

    config = load_config({"task": "session", "model.name": "mine"})
    assert answers(config, "model.width") == "search"
    assert answers(config, "model.noise") == answers(config, "model.negatives") == "warm search"
    assert answers(config, "model.dropout") == "warm search"
    assert answers(config, "model.decoding.temperature") == "resume scoring search"


def test_a_resume_refuses_a_renamed_column_that_is_called_test(tmp_path):
    def mix(column):
        return load_config({"features.weight": "test", "data.sources.web": {"train": "logs", "rename.test": column}})

    recorded = {"format": 2, "config": mix("a").as_dict(), "inputs": {}}
    with pytest.raises(UserError, match=r"rename\.test: a there, b here"):
        check_same_run(Location.of(tmp_path), recorded, mix("b"), {})


def test_the_settings_that_shape_rows_are_in_the_cache_key():
    left_out = fields_marked(DataConfig, NOT_IN_CACHE_KEY)
    assert {"train", "shuffle", "sample"} <= left_out
    assert not {"separator", "columns", "escape", "block_mb"} & left_out


def test_conditions_name_real_keys():
    config = Config()
    fields = list(keys.schema_fields(config))
    markers = [marker for field in fields for marker in field.owner.model_fields[field.name].metadata]
    named = {getattr(marker, part, None) for marker in markers for part in ("unless_set", "needs_key")} - {None}
    assert named and named <= {field.key for field in fields}


def test_the_lists_of_keys_in_the_docs_are_current():
    with_current_lists = runpy.run_path(str(ROOT / "docs" / "write_config_reference.py"))["with_current_lists"]
    pages = [page for page in (ROOT / "docs").glob("*.md") if "<!-- keys:" in page.read_text()]
    assert {page.name for page in pages} >= {"configs.md", "daily.md", "resuming.md"}
    for page in pages:
        assert page.read_text() == with_current_lists(page.read_text()), page.name
