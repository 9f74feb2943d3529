"""The service against `predict` on Arrow tables, which takes none of its short cuts."""

import json
import random

import numpy as np
import pyarrow as pa
import pytest

import rayrec
from rayrec import UserError
from rayrec.serving.limits import Limits
from rayrec.serving.requests import OverLimit, RequestError
from rayrec.serving.service import Service
from tests.helpers import ROOT, SMALL, table
from tests.shop import DIN, SHOP, shop_table
from tests.tasks.click import joined_shop
from tests.tasks.retrieval import library

STORED = ROOT / "tests" / "stored"
QUICK = {"train.max_steps": 3, "run.tensorboard": False}
NESTED = {
    "features": {
        "label": "spent",
        "objective": "regression",
        "dense.columns": "user.age",
        "sparse": {"columns": ["user.id", "ad.of.item"], "ids": "dynamic"},
        "fields": {
            "slot": {"rows": 11},
            "pair": {"cross": ["slot", "user.id"], "rows": 53},
            "cart": {"columns": "cart.sku", "holds": "bag", "rows": 31},
        },
    },
    "model": {"name": "dnn", "mlp": [8]},
    "embeddings.dim": 4,
    "train.batch_size": 64,
}
NUMBERED = {
    "features": {"dense.columns": [], "sparse": {"columns": "item", "ids": "integer", "rows": 4}},
    "model": {"name": "dnn", "mlp": [8]},
    "embeddings.dim": 4,
    "train.batch_size": 64,
}
TIMED = {
    "task": "session",
    "features": {"time_gaps": True, "max_length": 4},
    "model": {"name": "sasrec", "layers": 1, "dim": 8},
    "train.batch_size": 4,
}
SESSION = {"items": ["a", "b", "c", "d"], "times": [1, 5, 60, 700]}
TEXT = {
    "task": "seq2seq",
    "features": {"source": "en", "target": "de", "max_length": 8, "vocabulary.size": 40},
    "model": {"dim": 16, "heads": 2, "feed_forward": 16, "encoder_layers": 1, "decoder_layers": 1},
    "train.batch_size": 16,
}
ODD_VALUES = [
    *(None, "", " 3 ", "3.0", "NaN", "null", "true", "x y", "1e+20", "[1, 2]", "é", "1_0"),
    *(True, 3, -1, 2**53 + 1, 2**64, 10**40, 3.0, 0.5, 1e20, 1e300, float("nan"), float("inf")),
    *(
        [],
        [3],
        ["3"],
        [3, 4],
        [3, "x"],
        [True],
        [0.5],
        [None],
        [[3], [4]],
        [[3], 4],
        [{"a": 1}],
        [3, 0, 0, 0],
        {},
        {"a": 1},
    ),
]


def nested_table(count):
    rows = [
        {
            "spent": at % 7 / 2,
            "user": {"id": f"u{at % 9}", "age": 20 + at % 9},
            "ad": {"of": {"item": at % 13}},
            "slot": at % 3,
            "cart": [{"sku": f"s{sku}"} for sku in range(at % 4)],
        }
        for at in range(count)
    ]
    return pa.Table.from_pylist(rows)


def text_table(count):
    words = ["one", "two", "three", "four", "ten"]
    sources = [" ".join(words[at % 3 : at % 3 + 1 + at % 2]) for at in range(count)]
    return pa.table({"en": sources, "de": [source[::-1] for source in sources]})


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """Gives a model by name, with rows for it. Each is trained when it is first asked for."""
    folder = tmp_path_factory.mktemp("served")
    impressions, users, items = joined_shop.tables(num_rows=300)

    def ranker():
        loans = library.loans().assign(label=lambda rows: rows["user"] % 2, hour=lambda rows: rows.index % 24)
        fields = {"genre": {"ids": "vocabulary"}, "tags": library.ITEM_FEATURES["fields"]["tags"]}
        features = {"dense.columns": "hour", "sparse": {"columns": ["user", "book"], "rows": 997}, "fields": fields}
        books = library.books().rename(columns={"item": "book"})
        joins = {"books": {"path": library.save(books, folder / "stock.csv"), "key": "book"}}
        loans = loans.rename(columns={"item": "book"})
        return joined_shop.SETTINGS | {"features": features, "data.joins": joins, "data.train": loans}, None

    recipes = {
        "plain": lambda: (SMALL | {"data.train": table(300)}, table(40, 1)),
        "several labels": lambda: (SHOP | {"data.train": shop_table(300)}, shop_table(40, 1)),
        "history": lambda: (SHOP | {"data.train": shop_table(300)}, shop_table(40, 1)),
        "nested": lambda: (NESTED | {"data.train": nested_table(200)}, nested_table(40)),
        "joins": lambda: (joined_shop.joined_settings(folder, impressions, users, items), pa.table(impressions[:40])),
        "retrieval": lambda: (
            library.with_features(folder),
            pa.table({"user": range(310, 350), "history": [[f"b{at}"] * (at % 2) for at in range(40)]}),
        ),
        "ranker": ranker,
        "timed": lambda: (TIMED | {"data.train": pa.Table.from_pylist([SESSION] * 16)}, None),
        "numbered": lambda: (NUMBERED | {"data.train": pa.table({"label": [0, 1] * 32, "item": [1, 2] * 32})}, None),
        "text": lambda: (TEXT | {"data.train": text_table(48)}, text_table(8)),
    }
    cases = {}

    def get(name):
        if name not in cases:
            if name in recipes:
                settings, rows = recipes[name]()
                overrides = QUICK | (DIN if name == "history" else {}) | {"run.dir": str(folder / name)}
                cases[name] = rayrec.load(rayrec.train(settings, overrides, local=True)["run_dir"], "cpu"), rows
            elif name == "session":
                model = rayrec.load(STORED / "format-3" / "sasrec", "cpu")
                known = model.embed(items=True).column(0).to_pylist()
                sessions = [known[at % 5 : at % 5 + at % 4] for at in range(40)]
                others = {name: [[None] * len(each) for each in sessions] for name in model.encoder.columns}
                cases[name] = model, pa.table(others | {"items": sessions})
            else:
                model = rayrec.load(STORED / "format-1" / "hashed", "cpu")
                cases[name] = model, table(40, 1)
        return cases[name]

    return get


CLICKS = ["plain", "several labels", "history", "nested", "joins", "verbatim"]
ALL = [*CLICKS, "session", "retrieval", "text"]


def assert_equal(answer, expected):
    """`expected` is an Arrow table, or another answer."""
    assert not isinstance(answer, RequestError), answer.message
    expected = expected.to_pydict() if isinstance(expected, pa.Table) else expected
    assert list(answer) == list(expected)
    for name, values in answer.items():
        assert len(values) == len(expected[name])
        for ours, theirs in zip(values, expected[name], strict=True):
            if name.startswith("score"):
                np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=2e-6)
            else:
                assert ours == theirs


def refusal(service, request, kind=RequestError):
    """The error of a request that stands between two good ones."""
    good = {"rows": [{}]}
    first, error, last = service.predict([good, request, good])
    assert type(error) is kind and error.__traceback__ is None
    assert_equal(first, last)
    return error


@pytest.mark.parametrize("name", ALL)
def test_requests_of_every_form_get_the_results_of_predict(case, name):
    model, rows = case(name)
    service = Service(model)
    service.warm()
    expected = model.predict(rows)
    dicts = json.loads(json.dumps(rows.to_pylist()))
    sparse = [{key: value for key, value in row.items() if value is not None} for row in dicts]
    spans = [*((at, 1) for at in range(4)), (4, 3), (7, 0), (1, len(rows) - 1)]
    requests = [{"rows": each[at : at + count]} for each in (dicts, sparse) for at, count in spans]
    requests += [{"columns": rows.slice(at, count).to_pydict()} for at, count in spans]
    for answer, (at, count) in zip(service.predict(requests), spans * 3, strict=True):
        assert_equal(answer, expected.slice(at, count))
    assert_equal(model.predict(dicts).to_pydict(), expected)


@pytest.mark.parametrize("name", CLICKS)
def test_shared_columns_give_the_scores_of_repeated_ones(case, name):
    model, rows = case(name)
    service, dicts, draw = Service(model), rows.slice(0, 6).to_pylist(), random.Random(0)
    for _ in range(12):
        shared = draw.sample(rows.column_names, draw.randint(1, rows.num_columns))
        if ("tags" in shared) != ("tag_weights" in shared):
            shared += ["tags", "tag_weights"]
        user = {key: value for key, value in draw.choice(dicts).items() if key in shared}
        own = [{key: value for key, value in row.items() if key not in shared} for row in dicts]
        if not any(key.split(".")[0] in own[0] for key in model.encoder.columns):
            own = [{} for _ in own]
        expected = model.predict(pa.Table.from_pylist([row | user for row in dicts], rows.schema))
        many, one = service.predict([{"user": user, "rows": own}, {"user": user, "rows": own[:1]}])
        assert_equal(many, expected)
        assert_equal(one, expected.slice(0, 1))


def test_a_users_features_are_encoded_once(case, monkeypatch):
    model, _ = case("history")
    from rayrec.tasks.features import encoder

    sizes, read = [], encoder.read_id_lists
    monkeypatch.setattr(encoder, "read_id_lists", lambda cells, *rest: sizes.append(len(cells)) or read(cells, *rest))
    request = {"user": {"seen": [1, 2, 3]}, "rows": [{"item": item} for item in range(50)]}
    (answer,) = Service(model).predict([request])
    assert len(answer["score"]) == 50 and set(sizes) <= {0, 1}


@pytest.mark.parametrize("name", [*CLICKS, "session", "retrieval"])
def test_an_answer_does_not_depend_on_its_batch(case, name):
    model, rows = case(name)
    service, dicts, draw = Service(model), rows.to_pylist(), random.Random(1)
    columns = list(model.encoder.columns)
    for column in draw.sample(columns, min(3, len(columns))):
        requests = [{"rows": [draw.choice(dicts) | {column: value}]} for value in ODD_VALUES]
        alone = [service.predict([request])[0] for request in requests]
        for _ in range(12):
            chosen = draw.sample(range(len(requests)), draw.choice([2, 2, 6]))
            for at, answer in zip(chosen, service.predict([requests[at] for at in chosen]), strict=True):
                if isinstance(alone[at], RequestError):
                    assert vars(answer) == vars(alone[at])
                else:
                    assert_equal(answer, alone[at])
        for request, answer in zip(requests, alone, strict=True):
            if isinstance(answer, RequestError):
                assert answer.row == 0 and answer.column, (request, answer.message)


def test_the_times_of_a_session_are_read_without_regard_to_other_requests(case):
    model, _ = case("timed")
    items = model.embed(items=True).column(0).to_pylist()[:3]
    times = ([20240101, 20240105, 20240301], [1, 2, 3], [5, 60, 700], [1_700_000_000, None, 1_700_009_000])
    requests = [{"rows": [{"items": items, "times": each}]} for each in times]
    for request, answer in zip(requests, Service(model).predict(requests), strict=True):
        np.testing.assert_allclose(answer["scores"], model.predict(request["rows"])["scores"].to_pylist(), rtol=1e-4)


def test_the_short_cuts_read_every_value_as_a_table_does(case):
    model, rows = case("plain")
    for column in ("I1", "C1"):
        for value in ODD_VALUES:
            row = rows.slice(0, 1).to_pylist()[0] | {column: value}
            (answer,) = Service(model).predict([{"rows": [row]}])
            try:
                expected = model.predict({key: [cell] for key, cell in row.items()})
            except UserError:
                assert isinstance(answer, RequestError), value
            else:
                assert_equal(answer, expected)


def test_lists_that_look_padded_only_beside_other_requests_are_answered(case):
    model, _ = case("history")
    requests = [{"rows": [{"seen": [item, 0, 0, 0]}]} for item in range(1, 9)]
    for request, answer in zip(requests, Service(model).predict(requests), strict=True):
        assert_equal(answer, model.predict(request["rows"]))


@pytest.mark.parametrize(
    ("request_", "row", "column", "words"),
    [
        ({"rows": [{}, {"price": "cheap"}]}, 1, "price", "Row 1 (from 0), column price: 'cheap' is not a finite"),
        ({"rows": [{"slot": 9}]}, 0, "slot", "is not a whole number below the 4 rows"),
        ({"rows": [{"item": 1}, {"item": 2}, {"item": {"id": 3}}]}, 2, "item", "Row 2 (from 0): Column item holds"),
        ({"rows": [{"item": 1}, {"item": 1, "pricee": 2}]}, 1, "price", "Did you mean pricee?"),
        ({"rows": [{}, 3]}, 1, None, "Give each row as an object"),
        ({"user": {"price": "cheap"}, "rows": [{}, {}]}, None, "price", "user, column price: 'cheap'"),
        ({"user": {"price": 1}, "rows": [{}, {"price": 2}]}, 1, "price", "user gives this column too"),
        ({"user": {"price": 1}, "rows": [{"price": 2}]}, 0, "price", "user gives this column too"),
        ({"columns": {"price": [1], "item": [1, 2]}}, None, "item", "has 2 rows"),
        ({"row": []}, None, None, "Did you mean rows?"),
        ({"rows": {}}, None, None, "rows should be a list"),
        ({"rows": [], "k": 3}, None, None, "for session and retrieval models"),
        ([], None, None, "should be an object"),
    ],
)
def test_a_bad_request_fails_alone_and_names_its_place(case, request_, row, column, words):
    error = refusal(Service(case("history")[0]), request_)
    assert (error.row, error.column) == (row, column) and words in error.message


@pytest.mark.parametrize(
    ("request_", "row", "column"),
    [
        ({"rows": [{}] * 51}, None, None),
        ({"columns": {"item": np.arange(51)}}, None, None),
        ({"rows": [{"item": 1} | {f"x{row}_{key}": 1 for key in range(30)} for row in range(40)]}, None, None),
        ({"user": {f"x{key}": 1 for key in range(1001)}, "rows": [{}, {}]}, None, None),
        ({"rows": [{"seen": [1] * 101}]}, 0, "seen"),
        ({"rows": [{}, {"seen": [[1] * 60, [2] * 60]}]}, 1, "seen"),
        ({"rows": [{}, {"seen": "^".join("1" * 101)}]}, 1, "seen"),
        ({"rows": [{"item": [[[[[1]]]]]}]}, 0, "item"),
        ({"user": {"seen": [1] * 101}, "rows": [{}, {}]}, None, "seen"),
        ({"user": {"tags": ["a"] * 100, "tag_weights": [1] * 100}, "rows": [{}] * 50}, None, "tags"),
    ],
)
def test_a_request_over_a_limit_is_refused(case, request_, row, column):
    service = Service(case("history")[0], limits=Limits(rows=50, list_length=100, depth=4, body_bytes=5000))
    error = refusal(service, request_, OverLimit)
    assert (error.row, error.column) == (row, column) and "limit" in error.message


@pytest.mark.parametrize("name", ["session", "retrieval"])
def test_recommend_gives_the_items_of_predict(case, name):
    model, rows = case(name)
    service, draw = Service(model), random.Random(2)
    history = service.model.task.recommender().history_column
    known = model.embed(items=True).column(0).to_pylist()
    requests, expected = [], []
    for at, row in enumerate(rows.to_pylist()):
        k, exclude_seen = draw.choice([1, 5, 500]), draw.random() < 0.5
        exclude = draw.sample(known, draw.choice([0, 2, len(known) - 2]))
        options = {"k": k, "exclude_seen": exclude_seen, "exclude": [*exclude, "unheard of"]}
        requests.append({"items": row.pop(history), "user": row} | options)
        expected.append(model.predict(rows.slice(at, 1), k, exclude_seen, exclude_items=exclude).to_pylist()[0])
    for answer, wanted in zip(service.recommend(requests), expected, strict=True):
        assert_equal(answer, wanted)


def test_bad_requests_for_recommendations_fail_alone(case):
    service = Service(case("retrieval")[0], limits=Limits(top_k=30, list_length=5, output_items=50))
    refused = {
        "k is over the limit of 30": {"k": 31},
        "k should be at least 1": {"k": 0},
        "k should be a whole number": {"k": True},
        "exclude has 6 values": {"exclude": [1] * 6},
        "items has 6 values": {"items": [1] * 6},
        "items should hold item ids": {"items": [[1]]},
        "Did you mean exclude?": {"exclued": []},
        "user has no column user": {"user": {"id": 3}},
        "The request, column user": {"user": {"user": [1, 2]}},
        "Column exclude": {"exclude": [1e30]},
    }
    *errors, good = service.recommend([*refused.values(), {"user": {"user": 3}}])
    for words, error in zip(refused, errors, strict=True):
        assert words in error.message and error.row is None
    assert len(good["items"]) == 20
    assert "rows times k" in refusal(service, {"rows": [{}] * 2, "k": 26}, OverLimit).message


def test_a_ranker_orders_the_candidates_with_their_joined_features(case):
    (model, _), (ranker, _) = case("retrieval"), case("ranker")
    service = Service(model, ranker, candidates=30, ranker_item="Book")
    service.warm()
    assert [column.name for column in service.user_inputs] == ["hour", "user"]
    users = [{"user": user, "hour": user % 24} for user in (3, 4, 999)]
    requests = [{"user": user, "k": 5, "exclude": ["b3"]} for user in users]
    *answers, bad, more = service.recommend([*requests, {"user": {"hour": "late"}}, {"k": 40}])
    for user, answer in zip(users, answers, strict=True):
        books = model.predict([user], 30, exclude_items=["b3"])["items"][0].as_py()
        scores = ranker.predict(pa.Table.from_pylist([user | {"book": book} for book in books]))["score"].to_numpy()
        best = np.argsort(-scores)[:5]
        assert_equal(answer, {"items": [books[at] for at in best], "scores": scores[best]})
    assert bad.column == "hour" and len(more["items"]) == 40
    everything = model.embed(items=True).column(0).to_pylist()
    assert service.recommend([{"exclude": everything}]) == [{"items": [], "scores": []}]


def test_models_that_do_not_fit_together_are_refused(case):
    (model, _), (ranker, _) = case("retrieval"), case("ranker")
    with pytest.raises(UserError, match="reads no column item.*--ranker-item"):
        Service(model, ranker)
    with pytest.raises(UserError, match="which a retrieval model does not"):
        Service(model, model)
    with pytest.raises(UserError, match="--ranker is for session and retrieval models"):
        Service(ranker, ranker)
    with pytest.raises(UserError, match="The ranker cannot read the ids.*column item"):
        Service(model, case("numbered")[0]).warm()


@pytest.mark.parametrize("name", ["plain", "retrieval"])
def test_warming_refuses_a_model_without_finite_scores(case, name):
    model = rayrec.load(case(name)[0].snapshot.folder.path, "cpu")
    for weights in model.network.model.parameters():
        weights.data.fill_(float("nan"))
    with pytest.raises(UserError, match="not finite"):
        Service(model).warm()


def test_mapped_tables_are_warmed_and_only_real_requests_reach_the_drift_window(case):
    loaded, rows = case("plain")
    service = Service(rayrec.load(loaded.snapshot.folder.path, "cpu", mmap=True))
    service.warm()
    assert service.window.figures()["rows"] == 0
    answer, _ = service.predict([{"rows": rows.to_pylist()}, {"rows": [{"I1": "many"}]}])
    assert_equal(answer, loaded.predict(rows))
    assert service.window.figures()["rows"] == len(rows)
