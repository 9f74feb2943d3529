"""Rows are encoded here from the spec and docs/export.md alone, as a service in another language would."""

import bisect
import json
import math
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash

import rayrec
from rayrec.inference import export as writing
from tests.commands import cli
from tests.helpers import train, write
from tests.tasks.session.test_models import MODELS, SESSIONS

WORD = 2**64


def mix(value):
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        value = (value ^ value >> shift) * factor % WORD
    return value ^ value >> 31


def text(cell):
    return re.sub(r"^(-?\d+)\.0$", r"\1", str("" if cell is None else cell).strip(" "))


def key(cell, seed):
    if re.fullmatch(r"0|-?[1-9]\d*", cell := text(cell)) and -(2**63) <= int(cell) < WORD:
        return mix((mix(int(cell) % WORD) + seed) % WORD)
    return xxhash.xxh64_intdigest(cell.encode(), seed)


def number(spec, field, cell, row):
    seed, kind = int(field.get("seed", 0)), field["ids"]
    if kind == "dynamic":
        return key(cell, seed)
    if kind == "cross":
        singles = {each["name"]: each for each in spec["fields"] if each["holds"] == "one"}
        for part in field["parts"]:
            own = singles.get(part)
            value = number(spec, own, row[own["column"]], row) - own.get("add", 0) if own else key(row[part], 0)
            seed = mix((seed + value) % WORD)
        found = seed % field["rows"]
    elif kind == "hashed":
        found = xxhash.xxh32_intdigest(text(f"{field['prefix']}{cell}").encode(), seed % 2**32) % field["rows"]
    elif kind == "vocabulary":
        keys = spec["vocabularies"][field["vocabulary"]]
        found = 1 + keys.index(str(key(cell, seed))) if str(key(cell, seed)) in keys else 0
    elif kind == "buckets":
        found = 0 if cell is None else 1 + bisect.bisect_right(field["bounds"], cell)
    else:
        found = max(cell or 0, 0)
    return found + field["add"]


def encoded(spec, rows):
    singles = [field for field in spec["fields"] if field["holds"] == "one"]
    values = [[row[name] or 0 for name in spec["dense"]["columns"]] for row in rows]
    inputs = {
        "dense": np.float32([[math.copysign(math.log1p(abs(value)), value) for value in row] for row in values]),
        "ids": np.uint64([[number(spec, f, row.get(f.get("column")), row) for f in singles] for row in rows]),
    }
    for field in spec["fields"][len(singles) :]:
        ids, weights, lengths = np.zeros((len(rows), 9), np.uint64), np.zeros((len(rows), 9), np.float32), []
        for at, row in enumerate(rows):
            cells = row[field["column"]]
            kept = list(zip(cells, row.get(field["weights"], [1] * len(cells)), strict=True))
            lengths.append(len(kept := kept[-(field["max_length"] or len(kept)) :]))
            ids[at, : len(kept)] = [number(spec, field, cell, row) for cell, _ in kept]
            weights[at, : len(kept)] = [each / (len(kept) if field["pooling"] == "mean" else 1) for _, each in kept]
        name = field["name"]
        inputs |= {f"ids/{name}": ids, f"weights/{name}": weights, f"lengths/{name}": np.int64(lengths)}
    return {
        name: inputs[name].astype(np.float32 if "float" in each["type"] else np.int64)
        for name, each in spec["inputs"].items()
    }


def impressions(count, seed):
    random = np.random.default_rng(seed)
    return [
        {
            "label": int(random.random() < 0.3),
            "buy": int(random.random() < 0.2),
            "price": None if random.random() < 0.1 else float(random.normal(2, 9)),
            "user": str(random.choice([f"u{random.integers(300)}", random.integers(-9, 300), " 7.0", ""])),
            "item": int(random.integers(200 + 50 * seed)),
            "hour": int(random.integers(24)),
            "seen": random.integers(250, size=random.integers(9)).tolist(),
            "tags": [f"t{tag}" for tag in random.integers(30, size=size)],
            "strengths": random.random(size).tolist(),
        }
        for size in random.integers(4, size=count)
    ]


def features(user_ids):
    fields = {
        "user": {"ids": user_ids},
        "item": {"ids": "vocabulary"},
        "hour": {"ids": "integer", "rows": 24},
        "band": {"columns": "price", "ids": "buckets", "quantiles": 4},
        "pair": {"cross": ["band", "user", "buy"], "rows": 101},
        "seen": {"holds": "history", "table": "item", "max_length": 5},
        "tags": {"holds": "bag", "weights": "strengths", "pooling": "sum", "rows": 53},
    }
    return {"dense": {"columns": "price"}, "fields": fields}


PLAIN = {"dense": {"columns": "price"}, "sparse": {"columns": ["user", "item"], "rows": 97}}
CLICK_MODELS = {
    "dlrm": PLAIN | {"sparse": PLAIN["sparse"] | {"ids": "dynamic"}},
    "dnn": PLAIN | {"sparse": PLAIN["sparse"] | {"ids": "paddlerec", "shared": True}},
    "logistic": PLAIN | {"dense": {"columns": []}},
    "wide_deep": {"fields": {"tags": {"holds": "bag"}}},
    "deepfm": features("dynamic"),
    "dcn_v2": PLAIN,
    "din": features("hashed"),
    "mmoe": PLAIN | {"label": ["label", "buy"]},
}


@pytest.fixture(scope="module")
def clicks(tmp_path_factory):
    file = tmp_path_factory.mktemp("clicks") / "rows.parquet"
    pq.write_table(pa.Table.from_pylist(impressions(600, 0)), file)
    return {"data.train": file, "train.batch_size": 100, "embeddings.init_range": 0.5, "run.tensorboard": False}


def exported(run, folder, *options):
    cli("export", run, "-o", folder / "model.onnx", *options)
    return onnxruntime.InferenceSession(folder / "model.onnx"), json.loads((folder / "model.features.json").read_text())


@pytest.mark.parametrize("name", CLICK_MODELS)
def test_click_models_score_the_same_from_the_spec_alone(clicks, tmp_path, monkeypatch, name):
    if weights_apart := name == "dlrm":
        monkeypatch.setattr(writing, "ONE_FILE_BYTES", 0)
    run = train(clicks, features=CLICK_MODELS[name], model__name=name, run__dir=tmp_path / "run")["run_dir"]
    (session, spec), rows, model = exported(run, tmp_path / "out"), impressions(150, 1), rayrec.load(run)
    expected = model.predict(rows)
    assert (list(spec["outputs"]), expected["score"].to_numpy().std() > 0.003) == (expected.column_names, True)
    for inputs in (encoded(spec, rows), model.onnx_inputs(rows)):
        np.testing.assert_allclose(session.run(None, inputs), expected.columns, atol=1e-5)
    assert len(list((tmp_path / "out").iterdir())) == 2 + weights_apart
    assert str(Path(rayrec.__file__).parent).encode() not in (tmp_path / "out" / "model.onnx").read_bytes()


@pytest.mark.parametrize("name", ["srgnn", "causal"])
def test_session_models_recommend_the_same(tmp_path, name):
    run = train(SESSIONS, model=MODELS[name], features__max_length=4, run__dir=tmp_path / "run")["run_dir"]
    session, spec = exported(run, tmp_path, "--top-k", "3")
    sessions = [[1, 2, 1, 3], [5], [], [2, "new", 3], [1, 2, 3, 2, 4, 4, 2], ["new"]]
    numbers = {item: number for number, item in enumerate(spec["items"])}
    padded = [[numbers.get(str(item), -1) for item in each] + [-1] * (8 - len(each)) for each in sessions]
    items, scores = session.run(None, {"clicks": np.array(padded)})
    expected = rayrec.load(run).predict({"items": sessions}, top_k=3).to_pydict()
    np.testing.assert_allclose(scores, expected["scores"], atol=1e-6)
    assert [[int(spec["items"][number]) for number in row] for row in items] == expected["items"]


OWN_MODEL = """
from typing import Literal
import torch
from rayrec import plugins
from rayrec.models.click import ClickModelConfig

class Own(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.zeros(1))

    def forward(self, dense, embedded):
        return embedded.sum((1, 2)) + self.bias + {}

@plugins.model
class OwnConfig(ClickModelConfig):
    name: Literal["own"] = "own"

    def build(self, shape):
        return Own()
"""


@pytest.mark.parametrize(
    ("term", "message"),
    [("torch.compiler.is_exporting()", "scores otherwise"), ("hash(dense.numpy().tobytes()) % 2", "cannot turn")],
)
def test_a_model_that_does_not_survive_export_leaves_the_old_file(clicks, tmp_path, term, message):
    code, out = write(tmp_path / "own.py", [OWN_MODEL.format(term)]), write(tmp_path / "out" / "a.onnx", ["old"])
    run = train(clicks, code=str(code), features=PLAIN, model__name="own", run__dir=tmp_path / "run")["run_dir"]
    assert message in cli("export", run, "-o", out, "--code", code, code=2)
    assert (list(out.parent.iterdir()), out.read_text()) == ([out], "old\n")
