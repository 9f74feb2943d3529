"""Models of every task behind a real server, called as JSON and with Triton's client."""

import json
import random
import shlex
import struct
from contextlib import ExitStack
from functools import cache

import jsonschema
import numpy as np
import openapi_spec_validator
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import rayrec
from rayrec.serving.limits import Limits
from rayrec.serving.live import LiveService
from rayrec.serving.settings import ServeSettings
from rayrec.serving.tensors import DTYPES
from tests.helpers import ROOT, train, write
from tests.serving.servers import listening, metric
from tests.shop import SHOP, shop_table, write_shop
from tests.tasks.retrieval import library

LIMITS = Limits(rows=50, list_length=30, top_k=40)
TEXT_MODEL = {
    "task": "seq2seq",
    "features": {"source": "en", "target": "de", "max_length": 6, "vocabulary.size": 24, "masking.min_length": 3},
    "model": {"dim": 8, "heads": 1, "feed_forward": 8, "encoder_layers": 1, "decoder_layers": 1},
    "train.batch_size": 8,
    "run.tensorboard": False,
}
SHOP_ROWS = shop_table(7, seed=1).drop_columns(["click", "stars", "importance", "day"]).to_pylist()
each_task = pytest.mark.parametrize("task", ["click", "session", "retrieval", "seq2seq"])


def trained(task, folder):
    if task == "session":
        return ROOT / "tests" / "stored" / "format-3" / "sasrec"
    if task == "click":
        settings = SHOP | {"data.train": write_shop(folder / "shop.csv", shop_table(300))}
    elif task == "retrieval":
        settings = library.with_features(folder)
    else:
        write(folder / "text.en", ["one two", "two six ten", "ten"] * 8)
        write(folder / "text.de", ["eins zwei", "zwei sechs zehn", "zehn"] * 8)
        settings = TEXT_MODEL | {"data.train": str(folder / "text")}
    return train(settings, run__dir=folder / "run", train__max_steps=3)["run_dir"]


class Served:
    """A model behind a server, with some `rows` for it, and the same `model` as `rayrec.load` gives it."""

    def __init__(self, task, folder, stack):
        run = trained(task, folder)
        live = LiveService(run, limits=LIMITS)
        stack.callback(live.stop)
        self.model, self.service = rayrec.load(run), live.current
        self.client = stack.enter_context(listening(live, limits=LIMITS))
        self.triton = stack.enter_context(triton.InferenceServerClient(self.client.base_url.netloc.decode()))
        if task == "session":
            items = list(map(str, self.model.embed(items=True)["item"].to_pylist()))
            self.rows = [{"items": items[:3]}, {"items": items[4:5]}, {"items": ["unknown", items[1]]}]
        elif task == "retrieval":
            self.rows = [
                {"user": 3, "history": ["b1", "b9"]},
                {"user": 17, "history": []},
                {"user": 9999, "history": ["b2"]},
            ]
        else:
            self.rows = SHOP_ROWS if task == "click" else [{"en": "one two"}, {"en": "ten é"}, {"en": "six"}]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with ExitStack() as stack:
        yield cache(lambda task: Served(task, tmp_path_factory.mktemp(task), stack))


def assert_same(answer, expected):
    """Columns of numbers agree up to rounding, and all others exactly."""
    assert list(answer) == list(expected)
    for name, column in expected.items():
        for found, wanted in zip(answer[name], column, strict=True):
            assert found == pytest.approx(wanted, abs=1e-5)


def inputs_of(columns, is_binary=True):
    inputs = [triton.InferInput(name, each.shape, np_to_triton_dtype(each.dtype)) for name, each in columns.items()]
    return [each.set_data_from_numpy(columns[each.name()], is_binary) for each in inputs]


def tensor_of(cells):
    """A column as a tensor. Lists are padded with empty text."""
    if not isinstance(cells[0], list):
        return np.array(cells, object if isinstance(cells[0], str) else None)
    width = max(map(len, cells))
    return np.array([[*map(str, cell), *[""] * (width - len(cell))] for cell in cells], object)


def plain(tensor):
    return np.vectorize(lambda each: each.decode() if isinstance(each, bytes) else each, [object])(tensor).tolist()


@each_task
def test_answers_are_those_of_predict(served, task):
    each = served(task)
    expected = each.model.predict(each.rows).to_pydict()
    response = each.client.post("/predict", json={"rows": each.rows})
    assert_same(response.json(), expected)
    assert response.headers["rayrec-model-version"] == each.service.version
    for number, row in enumerate(each.rows):
        alone = each.client.post("/predict", json={"rows": [row]}).json()
        assert_same(alone, {name: column[number : number + 1] for name, column in expected.items()})
    assert each.client.post("/predict", json={"rows": []}).json() == {name: [] for name in expected}


@pytest.mark.parametrize("task", ["session", "retrieval"])
def test_recommendations_are_those_of_predict(served, task):
    each = served(task)
    row = each.rows[0]
    best = each.model.predict([row], 1)["items"][0].as_py()
    expected = each.model.predict([row], 3, exclude_items=best).to_pylist()[0]
    user = dict(row)
    history = user.pop("items" if task == "session" else "history")
    request = {"user": user, "items": history, "k": 3, "exclude": best, "exclude_seen": False}
    assert_same(each.client.post("/recommend", json=request).json(), expected)


@each_task
@pytest.mark.parametrize("is_binary", [True, False], ids=["binary", "json"])
def test_tritons_client_gets_the_same_answers(served, task, is_binary):
    each = served(task)
    options = {"k": 3} if each.service.recommends else {}
    expected = each.model.predict(each.rows, *options.values()).to_pydict()
    columns = {name: tensor_of([row[name] for row in each.rows]) for name in each.rows[0]}
    outputs = None if is_binary else [triton.InferRequestedOutput(name, binary_data=False) for name in expected]
    result = each.triton.infer("m", inputs_of(columns, is_binary), outputs=outputs, request_id="7", parameters=options)
    assert_same({name: plain(result.as_numpy(name)) for name in expected}, expected)
    assert (result.get_response()["id"], result.get_response()["model_version"]) == ("7", each.service.version)
    for declared in each.triton.get_model_metadata("m")["outputs"]:
        output = result.get_output(declared["name"])
        assert (output["datatype"], len(output["shape"])) == (declared["datatype"], len(declared["shape"]))
        assert ("data" not in output) == is_binary


def test_tritons_client_can_make_its_other_calls(served):
    each = served("click")
    client, version = each.triton, each.service.version
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("m", version)
    assert not client.is_model_ready("m", "1")
    assert client.get_server_metadata()["version"] == rayrec.__version__
    inputs = {tensor.pop("name"): tensor for tensor in client.get_model_metadata("m")["inputs"]}
    assert inputs["seen"] == {"datatype": "BYTES", "shape": [-1, -1]}

    columns = {"item": np.array([[3], [4]], np.int32), "seen": np.array([[3, 5], [6, -1]]), "price": np.float16([2, 8])}
    rows = [{"item": 3, "seen": [3, 5], "price": 2}, {"item": 4, "seen": [6], "price": 8}]
    expected = each.client.post("/predict", json={"rows": rows}).json()
    options = {"request_compression_algorithm": "gzip", "response_compression_algorithm": "gzip"}
    result = client.infer("m", inputs_of(columns), version, parameters={"padding": -1}, **options)
    assert_same({name: result.as_numpy(name).tolist() for name in expected}, expected)
    with pytest.raises(InferenceServerException, match=r"\[400\] Row 1 .*column price"):
        client.infer("m", inputs_of({"price": np.array(["1", "dear"], object)}))
    with pytest.raises(InferenceServerException, match="it has 1 rows, but item has 2"):
        client.infer("m", inputs_of(columns | {"price": np.ones(1)}))


@pytest.mark.parametrize(
    ("task", "path", "request_", "status", "place"),
    [
        ("click", "/predict", {"rows": [{}, {"price": "dear"}]}, 400, {"row": 1, "column": "price"}),
        ("click", "/predict", {"rows": [{}, {}, {"item": [1, 2]}]}, 400, {"row": 2, "column": "item"}),
        ("click", "/predict", {"rows": [{}, 7]}, 400, {"row": 1}),
        ("click", "/predict", {"rows": [{"seen": [1] * 31}]}, 413, {"row": 0, "column": "seen"}),
        ("click", "/predict", {"rows": [{}] * 51}, 413, {}),
        ("click", "/predict", [], 400, {}),
        ("session", "/predict", {"rows": [{}], "k": 41}, 413, {}),
        ("session", "/recommend", {"items": ["1"], "k": 0}, 400, {}),
        ("session", "/recommend", {"items": ["1"] * 31}, 413, {}),
        ("session", "/recommend", {"items": ["1"], "exclude": ["1"] * 31}, 413, {}),
    ],
)
def test_a_refusal_names_the_place_and_the_model(served, task, path, request_, status, place):
    response = served(task).client.post(path, json=request_)
    assert response.status_code == status and place.items() <= response.json().items()
    assert response.headers["rayrec-model-version"] == served(task).service.version


def test_metrics_count_requests_and_rows(served):
    each = served("click")

    def counts():
        by_status = [
            metric(each.client, "rayrec_requests_total", route="predict", status=code) for code in ("200", "400")
        ]
        timed = metric(each.client, "rayrec_request_duration_seconds_count", route="predict")
        return np.array([*by_status, timed, metric(each.client, "rayrec_batch_rows_sum")])

    before = counts()
    each.client.post("/predict", json={"rows": each.rows})
    each.client.post("/predict", content="{")
    each.client.get("/private-path")
    assert (counts() - before).tolist() == [1, 1, 2, len(each.rows)]
    assert metric(each.client, "rayrec_model_info", version=each.service.version, task="click") == 1
    assert "private" not in each.client.get("/metrics").text


@each_task
def test_the_schema_and_the_announced_call_fit_the_model(served, task):
    each = served(task)
    document = each.client.get("/openapi.json").json()
    openapi_spec_validator.validate(document)
    assert ("/recommend" in document["paths"]) == each.service.recommends
    assert document["components"]["schemas"]["Row"]["properties"].keys() >= each.rows[0].keys()
    jsonschema.validate({"rows": each.rows}, schema_of(document, "/predict"))
    for path in {"/predict", "/recommend", "/v2/models/{name}/infer"} & document["paths"].keys():
        (example,) = schema_of(document, path)["examples"]
        jsonschema.validate(example, schema_of(document, path))
        assert each.client.post(path.format(name="m"), json=example).status_code == 200
    _, url, _, body = shlex.split(each.client.get("/").text.splitlines()[-1])
    assert each.client.post(url.removeprefix(ServeSettings().url), content=body).status_code == 200


def schema_of(document, path, status=None):
    """The schema of a path's request, or of its answer with this status."""
    operation = document["paths"][path]["post"]
    message = operation["requestBody"] if status is None else operation["responses"][str(status)]
    return message["content"]["application/json"]["schema"] | {"components": document["components"]}


_VALUES = {
    "null": [None],
    "boolean": [True, False],
    "integer": [0, 1, 2, 3, 17, -1, 2**31, 2**63, -(2**63) - 1, 10**30, 10**400],
    "number": [0, 2.5, -0.0, 7.0, 1e-320, 1e39, -1e308, float("nan"), float("inf")],
    "string": ["", " ", "7", "b1", "1|2", "3^4", "1 2", "nan", "1e999", "\0", "é\U0001f600", "\n\t", "x" * 300],
}


def drawn(schema, components, chance):
    """A value that fits the schema, but for one place in twenty, where anything may stand."""
    schema = schema | chance.choice(schema.get("anyOf") or schema.get("oneOf") or [{}])
    if "$ref" in schema:
        schema = components[schema["$ref"].rpartition("/")[2]]
    kinds = schema.get("type") if chance.random() > 0.05 else None
    kind = kinds if isinstance(kinds, str) else chance.choice(kinds or [*_VALUES, "array", "object"])
    if kind == "array":
        return [drawn(schema.get("items", {}), components, chance) for _ in range(chance.randrange(4))]
    if kind == "object":
        properties, required = schema.get("properties", {"a": {}}), schema.get("required", [])
        names = [name for name in properties if name in required or chance.random() < 0.4]
        return {name: drawn(properties[name], components, chance) for name in names}
    return chance.choice(_VALUES[kind])


@each_task
def test_a_fuzz_of_the_schema_gets_only_documented_answers(served, task):
    client, chance = served(task).client, random.Random(0)
    document = client.get("/openapi.json").json()
    for path in sorted({"/predict", "/recommend"} & document["paths"].keys()):
        statuses = set()
        for _ in range(100):
            body = json.dumps(drawn(schema_of(document, path), document["components"]["schemas"], chance))
            response = client.post(path, content=body)
            assert response.status_code in (200, 400, 413), body
            jsonschema.Draft202012Validator(schema_of(document, path, response.status_code)).validate(response.json())
            statuses.add(response.status_code)
        assert statuses >= {200, 400}


def drawn_tensor(name, num_rows, chance):
    """An input of any type with any bits in it, and its binary data if it has any."""
    datatype, shape = chance.choice(list(DTYPES)), [num_rows, *chance.choice([[], [], [0], [1], [2]])]
    tensor, count = {"name": name, "datatype": datatype, "shape": shape}, int(np.prod(shape))
    if chance.random() < 0.3:
        kind = {"BO": "boolean", "BY": "string", "FP": "number"}.get(datatype[:2], "integer")
        return tensor | {"data": chance.choices(_VALUES[kind], k=count)}, b""
    if datatype == "BYTES":
        data = b"".join(struct.pack("<I", 2) + chance.choice([b"17", chance.randbytes(2)]) for _ in range(count))
    else:
        data = chance.randbytes(count * DTYPES[datatype].itemsize)
    return tensor | {"parameters": {"binary_data_size": len(data)}}, data


@each_task
def test_a_fuzz_of_tensors_finds_no_server_error(served, task):
    client, chance, statuses = served(task).client, random.Random(0), set()
    document, path = client.get("/openapi.json").json(), "/v2/models/{name}/infer"
    names = [*document["components"]["schemas"]["Row"]["properties"], "unknown"]
    for _ in range(100):
        num_rows = chance.randrange(3)
        inputs, data = zip(*(drawn_tensor(name, num_rows, chance) for name in chance.sample(names, 2)), strict=True)
        request = {"inputs": inputs, "parameters": {"binary_data_output": chance.random() < 0.5}}
        if chance.random() < 0.2:
            request = drawn(schema_of(document, path), document["components"]["schemas"], chance)
        text = json.dumps(request).encode()
        body = bytearray(text + b"".join(data))
        if chance.random() < 0.2:
            body[chance.randrange(len(body))] = chance.randrange(256)
        headers = {"inference-header-content-length": str(len(text))}
        response = client.post(path.format(name="m"), content=bytes(body), headers=headers)
        assert response.status_code in (200, 400, 413), body
        statuses.add(response.status_code)
    assert statuses >= {200, 400}
