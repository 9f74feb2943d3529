"""Under bf16 and fp16, scores keep the resolution of fp32."""

import numpy as np
import pytest
import torch

import rayrec
from rayrec.tasks.click.task import ClickTask
from rayrec.tasks.features.batch import Collator, model_inputs
from tests.helpers import scores, table, train
from tests.tasks.session.test_models import SESSIONS

ROWS = 4000
TWO_TOWERS = """
from typing import Literal
import torch
from rayrec import plugins
from rayrec.models.click import ClickModelConfig

@plugins.model
class TowersConfig(ClickModelConfig):
    name: Literal["towers"] = "towers"

    def build(self, shape):
        return Towers(shape)

class Towers(torch.nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.left, self.right = torch.nn.Linear(shape.num_dense, 8), torch.nn.Linear(shape.num_fields * shape.dim, 8)
        self.bias = torch.nn.Parameter(torch.zeros(1))

    def forward(self, dense, embedded):
        return (self.left(dense)[:, None] @ self.right(embedded.flatten(1))[:, :, None])[:, 0, 0] + self.bias
"""


@pytest.fixture
def brief(settings):
    return {key: value for key, value in settings.items() if key != "model"} | {
        "train.max_steps": 5,
        "embeddings.dim": 16,
    }


def distinct_share(values):
    return len(np.unique(values)) / len(values)


@pytest.mark.parametrize(("name", "precision"), [*((name, "bf16") for name in ClickTask.model_types), ("dlrm", "fp16")])
def test_click_scores_do_not_tie(brief, name, precision):
    run = train(brief, model__name=name, train__precision=precision)["run_dir"]
    assert distinct_share(scores(run, table(ROWS, seed=1))) > 0.97


def test_same_runs_the_whole_model_under_autocast(brief):
    model = rayrec.load(train(brief, train__precision="bf16", train__output_precision="same")["run_dir"])
    rows, plain = table(ROWS, seed=1), model.task.build_model().eval()
    plain.load_state_dict(model.network.model.state_dict())
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        logits = plain(
            *model_inputs(model.network.tables, Collator(model.task.fields, False)(model.encoder.encode(rows)[0]))
        )
    found = model.predict(rows)["score"].to_numpy()
    np.testing.assert_allclose(found, logits.float().sigmoid(), atol=1e-6)
    assert distinct_share(found) < 0.3


def test_a_plug_in_that_ends_in_a_product_does_not_tie(brief, tmp_path):
    (tmp_path / "towers.py").write_text(TWO_TOWERS)
    run = train(brief, code=str(tmp_path / "towers.py"), model__name="towers", train__precision="bf16")["run_dir"]
    assert distinct_share(scores(run, table(ROWS, seed=1))) > 0.97


@pytest.mark.parametrize("name", ["causal_attention", "srgnn"])
def test_the_items_of_a_session_do_not_tie(tmp_path, name):
    run = train(SESSIONS, model__name=name, train={"max_steps": 3, "precision": "bf16"}, run__dir=tmp_path)
    model = rayrec.load(run["run_dir"])
    ranked = model.predict({"items": [model.task.vocabulary.items.to_pylist()[:3]]}, top_k=300)
    assert distinct_share(ranked["scores"][0].as_py()) > 0.97
