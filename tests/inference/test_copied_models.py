"""A loaded model that is copied or pickled gives the scores of the original, or a clear refusal."""

import copy
import gc
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import cloudpickle
import pyarrow as pa
import pytest

import rayrec
from tests.helpers import ROOT, table, train, write
from tests.shop import SHOP, shop_table, write_shop
from tests.tasks.session.test_models import SESSIONS

OWN_CODE = ROOT / "examples" / "own_code.py"
COPIERS = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "cloudpickle": lambda model: pickle.loads(cloudpickle.dumps(model.predict)).__self__,
}


def assert_copies_outlive_the_original(run, rows, **options):
    for name, copier in COPIERS.items():
        original = rayrec.load(run, **options)
        expected, copied = original.predict(rows), copier(original)
        del original
        gc.collect()
        litter = [b"\x7f" * size for size in range(1000, 200_000, 1000)]  # takes the place of freed arrays
        assert copier(copied).predict(rows) == copied.predict(rows) == expected, name
        del litter


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize(("ids", "precision"), [("hashed", "fp32"), ("dynamic", "bf16")])
def test_click_models(settings, ids, precision, mmap):
    run = train(settings, features__sparse__ids=ids, train__precision=precision, train__max_steps=5)["run_dir"]
    assert_copies_outlive_the_original(run, table(200, seed=1), mmap=mmap)


def test_every_kind_of_field(tmp_path):
    run = train(SHOP, data__train=write_shop(tmp_path / "shop.csv", shop_table(300)), run__dir=tmp_path / "run")
    assert_copies_outlive_the_original(run["run_dir"], shop_table(50, seed=1))


@pytest.mark.parametrize("name", ["causal_attention", "srgnn"])
def test_session_models(tmp_path, name):
    run = train(SESSIONS, model={"name": name, "dim": 8}, train__max_steps=2, run__dir=tmp_path)["run_dir"]
    items = rayrec.load(run).task.vocabulary.items.to_pylist()
    assert_copies_outlive_the_original(run, {"items": [items[:3], items[5:6], []]})


def test_text_models(tmp_path):
    write(tmp_path / "pairs.en", ["one two", "two three", "three one four"] * 10)
    write(tmp_path / "pairs.de", ["eins zwei", "zwei drei", "drei eins vier"] * 10)
    settings = {
        "task": "seq2seq",
        "data.train": str(tmp_path / "pairs"),
        "features": {"source": "en", "target": "de", "max_length": 12, "vocabulary.size": 30},
        "model": {"dim": 16, "heads": 2, "feed_forward": 16, "encoder_layers": 1, "decoder_layers": 1},
        "run": {"dir": tmp_path / "run", "tensorboard": False},
    }
    assert_copies_outlive_the_original(train(settings, train__max_steps=2)["run_dir"], {"en": ["one two", "four"]})


def test_a_plug_in_model_scores_in_a_process_that_lacks_its_code_and_its_folder(settings, tmp_path):
    code = Path(shutil.copy(OWN_CODE, tmp_path))
    features = {"transforms": "hour_of_day", "constants.hour": "14102108", "fields.hour_of_day.rows": 24}
    settings = {key: value for key, value in settings.items() if key != "model"}
    run = train(settings, code=str(code), model__name="gated", features=features, train__max_steps=3)["run_dir"]
    rows = table(50, seed=1)
    assert_copies_outlive_the_original(run, rows, code=code)

    model = rayrec.load(run, code=code)
    pickled = pickle.dumps((model, rows))
    shutil.rmtree(run)
    code.unlink()
    program = "import pickle, sys; model, rows = pickle.load(sys.stdin.buffer); "
    program += "pickle.dump(pickle.loads(pickle.dumps(model)).predict(rows), sys.stdout.buffer)"
    answer = subprocess.run([sys.executable, "-c", program], input=pickled, stdout=subprocess.PIPE, check=True).stdout
    assert pickle.loads(answer) == model.predict(rows)


def test_mapped_tables_travel_by_name_and_never_become_another_models(settings, tmp_path):
    settings |= {"features.sparse.rows": 20_000, "train.max_steps": 2}
    first, second = (Path(train(settings, seed=seed, run__dir=tmp_path / str(seed))["run_dir"]) for seed in (1, 2))
    model, rows = rayrec.load(first, mmap=True), table(50, seed=1)
    expected, by_name = model.predict(rows), pickle.dumps(model)
    assert len(by_name) < len(pickle.dumps(rayrec.load(first, mmap=False))) / 20

    (first / "model").rename(tmp_path / "moved")
    shutil.copytree(second / "model", first / "model")
    with pytest.raises(rayrec.UserError, match="missing here or has changed"):
        pickle.loads(by_name)
    for copier in COPIERS.values():
        assert copier(model).predict(rows) == expected

    shutil.rmtree(first / "model")
    with pytest.raises(rayrec.UserError, match="mmap=False"):
        pickle.loads(by_name)
    shutil.copytree(tmp_path / "moved", first / "model")  # the same content in other files, as on another node
    assert pickle.loads(by_name).predict(rows) == expected


def test_a_deep_copy_has_weights_of_its_own(settings):
    model = rayrec.load(train(settings, train__precision="bf16", train__max_steps=1)["run_dir"])
    rows: pa.Table = table(20, seed=1)
    expected, copied = model.predict(rows), copy.deepcopy(model)
    model.network.model.output.bias.data += 1
    assert copied.predict(rows) == expected != model.predict(rows)
