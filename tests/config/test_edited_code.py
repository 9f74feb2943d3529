"""Edited plug-ins take effect at once, and never pass for the code that trained a run or a model."""

import re
import sys

import pytest

import rayrec
from rayrec import UserError
from rayrec.checkpoints.run_folder import check_same_run
from rayrec.config.loading import load_config
from rayrec.source_code import digest_of, own_sources
from rayrec.storage import Location
from tests.commands import cli, cli_json
from tests.helpers import scores, train

MODEL = """
from typing import Literal
from torch import nn
from rayrec import plugins
from rayrec.models.click import ClickModelConfig, side_by_side
SIGN_LINE

class Linear(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.layer = nn.Linear(shape.width, 1)

    def forward(self, dense, embedded):
        return SIGN * self.layer(side_by_side(dense, embedded)).squeeze(1)

@plugins.model
class Mine(ClickModelConfig):
    name: Literal["mine"] = "mine"

    def build(self, shape):
        return Linear(shape)
"""


@pytest.fixture
def settings(settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield settings | {"model": {"name": "mine"}, "train.max_steps": 20}
    for name in [name for name in sys.modules if name.startswith("edited")]:
        del sys.modules[name]


def write_code(folder, kind, sign):
    """Returns its name. Each edit keeps the size of the file, which fools Python's cache of bytecode."""
    if kind == "package":
        (folder / "edited_package").mkdir(exist_ok=True)
        (folder / "edited_package" / "signs.py").write_text(f"SIGN = {sign}")
        imports = "from . import signs\nSIGN = signs.SIGN"
        (folder / "edited_package" / "model.py").write_text(MODEL.replace("SIGN_LINE", imports))
        return "edited_package.model"
    (folder / "edited.py").write_text(MODEL.replace("SIGN_LINE", f"SIGN = {sign}"))
    return str(folder / "edited.py") if kind == "file" else "edited"


def setting_in(message):
    return re.search(r"run\.accept_code=\S+", str(message))[0]


@pytest.mark.parametrize("kind", ["file", "module", "package"])
def test_an_edit_takes_effect_and_is_refused_for_old_weights(settings, tmp_path, kind):
    code, run, valid = write_code(tmp_path, kind, "+1"), settings["run.dir"], settings["data.valid"]
    first = train(settings, code=code)
    before = scores(run)
    write_code(tmp_path, kind, "-1")

    setting = setting_in(cli("eval", run, valid, "--code", code, code=2))
    assert rayrec.load(run, code=code, overrides=[setting]).config.model.name == "mine"
    flipped = cli_json("eval", run, valid, "--code", code, "--set", setting)
    assert flipped["metrics"]["auc"] == pytest.approx(1 - first["metrics"]["auc"], abs=1e-4)
    with pytest.raises(UserError, match="other code for your model mine") as refusal:
        train(settings, code=code)
    assert setting_in(refusal.value) == setting

    write_code(tmp_path, kind, "+1")
    rayrec.load(run, code=code)
    assert (scores(run) == before).all()


def test_accepting_one_edit_accepts_no_other(settings, tmp_path):
    settings |= {"code": write_code(tmp_path, "file", "1"), "eval.keep": "last"}
    train(settings)
    write_code(tmp_path, "file", "2")
    with pytest.raises(UserError) as refusal:
        train(settings)
    settings["run.accept_code"] = setting_in(refusal.value).partition("=")[2]
    assert train(settings, train__max_steps=21)["resumed_from"] == 20
    write_code(tmp_path, "file", "3")
    with pytest.raises(UserError, match="other code"):
        train(settings)
    with pytest.raises(UserError, match="other code"):
        rayrec.load(settings["run.dir"], code=settings["code"])


def test_two_files_that_give_one_name_can_take_turns(settings, tmp_path):
    found = {}
    for name, sign in (("a", "+1"), ("b", "-1")):
        (tmp_path / name).mkdir()
        train(settings, code=write_code(tmp_path / name, "file", sign), run__dir=tmp_path / name / "run")
        found[name] = scores(tmp_path / name / "run")
    with pytest.raises(UserError, match="other code"):
        rayrec.load(tmp_path / "a" / "run")
    rayrec.load(tmp_path / "a" / "run", code=tmp_path / "a" / "edited.py")
    assert (scores(tmp_path / "a" / "run") == found["a"]).all()


def test_a_sweep_does_not_go_on_with_other_code_than_its_trials_had(settings, tmp_path):
    settings |= {"code": write_code(tmp_path, "file", "1"), "run.dir": str(tmp_path / "trials" / "000")}
    train(settings)
    write_code(tmp_path, "file", "2")
    config = load_config(settings)
    with pytest.raises(UserError, match="other code"):
        check_same_run(Location.of(tmp_path), {"format": 2, "config": config.as_dict(), "inputs": {}}, config, {})


def test_the_digest_follows_the_meaning_of_the_code_alone(tmp_path):
    def digest(name, text):
        (tmp_path / name).write_text(text)
        return digest_of(own_sources(tmp_path / name))

    plain = digest("a.py", "import torch\ndef f(x):\n    return x + 0, 'a'\n")
    assert digest("b.py", '"""Doc."""\r\nimport torch\ndef f(\n x,\n):  # why\n\t"Doc"\n\treturn (x+0, "a")') == plain
    others = [digest("c.py", f"import torch\ndef f(x): return x + {zero}, 'a'") for zero in ("0.0", "False", "None")]
    assert len({plain, *others}) == 4


def test_submit_refuses_two_files_of_one_name(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "parts.py").write_text("")
    code = f"code=[{tmp_path}/a/parts.py, {tmp_path}/b/parts.py]"
    assert "cannot both be shipped" in cli("submit", "train", "demo", code, "--address", "127.0.0.1:9", code=2)
