from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from sklearn.metrics import ndcg_score

import rayrec
from rayrec import UserError
from rayrec.config.loading import load_config, merge, to_yaml
from rayrec.data.preparation import run_here
from rayrec.data.ragged import Ragged
from rayrec.storage import Location
from rayrec.tasks.retrieval import sampling
from rayrec.training.launch import execute_locally, run_without_folder
from rayrec.training.plan import Plan
from rayrec.training.preparation import prepare
from rayrec.training.verify import TrainBriefly, compare_with_reference
from tests.commands import cli, cli_json
from tests.helpers import train, weight_bytes, write
from tests.tasks.retrieval import library
from tests.tasks.retrieval.library import BOOKS, GENRES, NEW_BOOKS, USERS, save


def trained(make_settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    settings = merge({}, make_settings(folder))
    return settings, train(settings, run__dir=folder / "run")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return trained(library.plain, tmp_path_factory)


@pytest.fixture(scope="module")
def featured(tmp_path_factory):
    return trained(library.with_features, tmp_path_factory)


def items_by_user(rows):
    return rows.groupby("user")["item"].agg(set).to_dict()


def seen_by(model, users):
    """What `exclude_seen` leaves out for each user."""
    everything, unseen = (
        model.predict({"user": users}, 1000, exclude)["items"].to_pylist() for exclude in (False, True)
    )
    return {user: set(a) - set(b) for user, a, b in zip(users, everything, unseen, strict=True)}


def vectors(table):
    return np.array(table["vector"].to_pylist())


def share_of_genre(items, genre):
    return np.mean([int(item[1:]) % GENRES == genre for item in items])


def test_metrics_are_per_user_and_leave_training_items_out(plain, tmp_path):
    settings, result = plain
    rows = pd.read_csv(settings["data"]["valid"]).sample(frac=1, random_state=0)[:700]
    training = pd.read_csv(settings["data"]["train"])
    model = rayrec.load(result["run_dir"])
    wanted, seen = items_by_user(rows), items_by_user(training)
    items = model.embed(items=True)
    names = np.array(items["item"].to_pylist())
    logits = vectors(model.embed({"user": list(wanted)})) @ vectors(items).T
    logits[[np.isin(names, list(seen[user])) for user in wanted]] = -99
    is_wanted = np.array([np.isin(names, list(own)) for own in wanted.values()])
    top = np.argsort(-logits)[:, :5]

    measured = cli_json(
        "eval", result["run_dir"], save(pd.concat([rows, rows[:50]]), tmp_path / "a.csv"), "--set", "features.k=5"
    )
    metrics = measured["metrics"]
    assert measured["rows"]["read"] == len(wanted)
    assert metrics["recall@5"] == pytest.approx(
        (np.take_along_axis(is_wanted, top, 1).sum(1) / is_wanted.sum(1)).mean()
    )
    assert metrics["ndcg@5"] == pytest.approx(ndcg_score(is_wanted, logits, k=5))
    assert metrics["coverage@5"] == len(np.unique(top)) / len(names)
    assert metrics["recall@5"] > 4 * metrics["popular_recall@5"] > 0
    assert model.predict({"user": list(wanted)}, 5, exclude_seen=True)["items"].to_pylist() == names[top].tolist()


def test_new_and_seen_targets_are_misses_and_by_takes_a_users_first_row(plain, tmp_path):
    model = rayrec.load(plain[1]["run_dir"])
    best = model.predict({"user": [1, 2]}, 1, exclude_seen=True)["items"].to_pylist()
    seen = min(seen_by(model, [1])[1])
    lines = ["user,item,shop", f"1,{best[0][0]},a", f"2,{best[1][0]},b", "1,x,b", "1,y,b", f"1,{seen},b"]
    result = cli_json("eval", plain[1]["run_dir"], write(tmp_path / "a.csv", lines), "--by", "shop")
    assert {shop: part["metrics"]["recall@20"] for shop, part in result["by"]["shop"].items()} == {"a": 0.25, "b": 1}


def test_new_users_go_by_their_history_or_else_get_the_popular_items(plain, tmp_path):
    settings, result = plain
    lines = ["user,history", "new,b3 b11 b19 unheard-of", "new,", "5,", "5,b3"]
    out = tmp_path / "out.parquet"
    cli("predict", result["run_dir"], write(tmp_path / "users.csv", lines), "-o", out, "--top-k", 10, "--exclude-seen")
    by_history, popular, known, with_more = pd.read_parquet(out).itertuples()
    assert share_of_genre(by_history.items, 3) == 1
    assert not {"b3", "b11", "b19"} & set(by_history.items)
    counts = pd.read_csv(settings["data"]["train"])["item"].value_counts(normalize=True)
    np.testing.assert_allclose([popular.scores, counts[popular.items]], [counts[:10]] * 2, rtol=1e-6)
    assert share_of_genre(known.items[:5], 5) == 1
    assert not np.allclose(known.scores, with_more.scores)

    cli(
        "predict",
        result["run_dir"],
        write(tmp_path / "one.csv", ["user", "5"]),
        "-o",
        out,
        "--top-k",
        10,
        "--exclude-seen",
    )
    assert list(pd.read_parquet(out)["items"][0]) == list(known.items)
    assert "user" in cli(
        "predict", result["run_dir"], write(tmp_path / "b.csv", ["who,what", *["5,1"] * 4]), "-o", out, code=2
    )


def test_new_users_and_items_go_by_their_features(featured, tmp_path):
    model = rayrec.load(featured[1]["run_dir"])
    new_users, new_books = list(range(USERS, USERS + GENRES)), [f"b{BOOKS + n}" for n in range(NEW_BOOKS)]
    for user, items in zip(new_users, model.predict({"user": new_users}, 10)["items"].to_pylist(), strict=True):
        assert share_of_genre(items, user % GENRES) >= 0.9
    among_new = model.predict({"user": list(range(GENRES))}, 2, allow_items=new_books)["items"].to_pylist()
    assert [share_of_genre(items, user) for user, items in enumerate(among_new)] == [1] * GENRES
    items = model.embed(items=True)
    np.testing.assert_allclose(vectors(model.embed(items.select(["item"]), items=True)), vectors(items), atol=1e-6)


def test_a_fresh_table_of_items_extends_the_catalogue(featured, tmp_path):
    run, out = featured[1]["run_dir"], tmp_path / "out.parquet"
    fresh = f"data.joins.books.path={save(library.books(400), tmp_path / 'books.csv')}"
    newest = write(tmp_path / "newest.txt", [f"b{number}" for number in range(300, 400)])
    users = write(tmp_path / "users.csv", ["user", "3"])
    cli("predict", run, users, "-o", out, "--top-k", 5, "--allow-items", newest, "--set", fresh)
    assert share_of_genre(pd.read_parquet(out)["items"][0], 3) == 1
    before, after = (rayrec.load(run, overrides=given).embed(items=True) for given in ([], [fresh]))
    assert (len(before), len(after)) == (BOOKS + NEW_BOOKS, 400)
    np.testing.assert_allclose(vectors(after[: len(before)]), vectors(before), atol=1e-6)


def test_features_from_the_rows_give_the_model_of_a_side_table(featured, tmp_path):
    settings, result = featured
    files = {}
    for role in ("train", "valid"):
        rows = pd.read_csv(settings["data"][role]).merge(library.users(), how="left").merge(library.books(), how="left")
        files[role] = save(rows, tmp_path / f"{role}.csv")
    flat = train(settings | {"data": files}, run__dir=tmp_path / "run")
    assert (
        weight_bytes(f"{flat['run_dir']}/model")["items-000-00000.weights.safetensors"]
        == weight_bytes(f"{result['run_dir']}/model")["items-000-00000.weights.safetensors"]
    )
    described = rayrec.load(flat["run_dir"]).embed(library.books()[BOOKS:], items=True)
    joined = rayrec.load(result["run_dir"]).embed(library.books()[BOOKS:][["item"]], items=True)
    np.testing.assert_allclose(vectors(described), vectors(joined), atol=1e-6)


VARIANTS = {
    "matrix factorisation": {"model": {"dim": 16, "user_ids": True, "history_share": 0}},
    "dense values alone": {"features": {"user_features.dense.columns": "age"}, "model.mlp": []},
    "a dynamic field and quantiles": {
        "features": {
            "user_features.fields.club.ids": "dynamic",
            "item_features.fields.band": {"columns": "price", "ids": "buckets", "quantiles": 4},
        }
    },
    "bf16 and uniform negatives": {"train.precision": "bf16", "model.negatives": 50, "model.popular_negatives": 0},
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_learn_from_frames(plain, tmp_path, name):
    frames = {}
    for role, file in plain[0]["data"].items():
        rows = pd.read_csv(file).merge(library.users(), how="left")
        frames[role] = rows.assign(item=rows["item"].str[1:].astype(int), price=rows["item"].str.len())
    data = {"train": frames["train"], "valid": frames["valid"], "test": frames["valid"]}
    result = rayrec.train(plain[0] | {"data": data}, VARIANTS[name] | {"run.dir": tmp_path}, local=True)
    assert result["test_metrics"] == result["metrics"]
    assert result["metrics"]["recall@20"] > 0.7
    model = rayrec.load(tmp_path)
    assert len(model.predict(frames["valid"][:0])) == 0
    (items,) = model.predict(library.users()[3:4], 5)["items"].to_pylist()
    assert [item % GENRES for item in items] == [3] * 5


def test_a_users_rows_with_other_features_are_other_queries(tmp_path):
    rows = library.loans().assign(user=lambda rows: rows["user"] // GENRES)
    rows["shelf"] = rows["item"].str[1:].astype(int) % GENRES
    settings = library.plain(tmp_path) | {"data": {"train": save(rows, tmp_path / "rows.csv")}, "optimizer.lr": 0.02}
    result = train(settings, features={"user_features.fields.shelf": {"rows": 101}}, run__dir=tmp_path / "run")
    assert result["rows"]["trained"] == 8 * len(rows[["user", "shelf"]].drop_duplicates())
    offered = rayrec.load(result["run_dir"]).predict({"user": [1, 1], "shelf": [2, 6]}, 10)["items"].to_pylist()
    assert (share_of_genre(offered[0], 2), share_of_genre(offered[1], 6)) == (1, 1)


@pytest.mark.parametrize("valid", ["random:25%", "last:3d", "after:2024-05-10", "leave-one-out"])
def test_held_out_pairs_are_seen_only_by_the_finished_model(plain, tmp_path, valid):
    rows = library.loans()
    repeated = pd.concat([rows, rows[:500]]) if valid.startswith("random") else rows
    data = {"train": save(repeated.sample(frac=1, random_state=0), tmp_path / "all.csv"), "valid": valid}
    result = train(plain[0] | {"data": data}, features__time="day", run__dir=tmp_path / "run")
    model = rayrec.load(result["run_dir"])
    assert seen_by(model, list(range(USERS))) == items_by_user(rows)
    assert result["metrics"]["recall@20"] > 0.7

    users = model.task.users
    assert len(users.trained.values) + len(users.held_out.values) == len(rows)
    held_out = pd.Series(model.task.vocabulary.original_ids(users.held_out.values).to_pylist()).value_counts()
    if valid.startswith("random"):
        assert held_out.sum() == pytest.approx(len(rows) / 4, rel=0.1)
    else:
        first_day = "2024-05-12" if valid == "leave-one-out" else "2024-05-10"
        assert held_out.to_dict() == rows["item"][rows["day"] >= first_day].value_counts().to_dict()


def test_eval_on_the_held_out_rows_gives_the_figures_of_validation(plain, tmp_path):
    data = {"train": save(library.loans(), tmp_path / "all.csv"), "valid": "after:2024-05-10"}
    result = train(plain[0] | {"data": data}, features__time="day", run__dir=tmp_path / "run")
    assert cli_json("eval", result["run_dir"], plain[0]["data"]["valid"])["metrics"] == pytest.approx(result["metrics"])
    assert result["metrics"] == pytest.approx(plain[1]["metrics"])


def test_held_out_rows_do_not_describe_an_item_that_was_trained_on(plain, tmp_path):
    rows = library.loans()
    rows.loc[len(rows)] = [0, "late", "2024-05-12"]
    rows["sold"] = rows.groupby("item").cumcount() + 1
    data = {"train": save(rows, tmp_path / "all.csv"), "valid": "after:2024-05-10", "block_mb": 0.02}
    features = {"time": "day", "item_features.dense.columns": "sold"}
    train(plain[0] | {"data": data}, features=features, train__max_steps=2, run__dir=tmp_path / "run")
    model = rayrec.load(tmp_path / "run")
    items = model.embed(items=True)
    last_rows = pd.concat([rows, rows[rows["day"] < "2024-05-10"]]).drop_duplicates("item", keep="last")
    described = last_rows.set_index("item").loc[items["item"].to_pylist()].reset_index()
    assert "late" in set(described["item"])
    np.testing.assert_allclose(vectors(items), vectors(model.embed(described, items=True)), atol=1e-6)


def test_a_model_that_reads_no_history_does_not_know_a_new_user_by_one(plain, tmp_path):
    train(plain[0], model__user_ids=True, model__history_share=0, model__popularity=0, run__dir=tmp_path)
    model, rows = rayrec.load(tmp_path), {"user": [9999, 9999], "history": [["b1"], []]}
    assert model.embed(rows)["known"].to_pylist() == [False, False]
    with_history, without = model.predict(rows, 5).to_pylist()
    assert with_history == without
    cli("export", tmp_path, "-o", tmp_path / "model.onnx", "--top-k", 5)
    _, scores = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, model.onnx_inputs(rows))
    np.testing.assert_allclose(scores, [without["scores"]] * 2, rtol=1e-4)


def test_an_empty_history_column_of_pandas_lists_nothing(plain):
    model = rayrec.load(plain[1]["run_dir"])
    assert model.predict(pd.DataFrame({"user": [1, 2], "history": np.nan})) == model.predict({"user": [1, 2]})


def test_without_item_features_no_row_can_describe_an_item(plain):
    with pytest.raises(UserError, match="knows items only by their ids"):
        rayrec.load(plain[1]["run_dir"]).embed({"item": ["new"]}, items=True)


def test_a_log_without_any_history_is_refused(plain, tmp_path):
    rows = pd.DataFrame({"user": range(50), "item": np.arange(50) % 9})
    with pytest.raises(UserError, match="No user has two items"):
        train(plain[0] | {"data": {"train": save(rows, tmp_path / "rows.csv")}}, run__dir=tmp_path / "run")


def test_nothing_is_found_where_there_is_nothing_to_learn(plain, tmp_path):
    """A target that leaked into its history, or a held-out item into training, would be found."""
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"user": random.integers(300, size=4000), "item": random.integers(400, size=4000)})
    data = {"train": save(rows, tmp_path / "noise.csv"), "valid": "random:20%"}
    result = train(plain[0] | {"data": data}, model__user_ids=True, run__dir=tmp_path / "run")
    assert result["metrics"]["recall@20"] < 0.09  # chance gives 0.05
    assert str(rayrec.load(result["run_dir"]).predict({"user": [1]})["items"].type.value_type) == "int64"


@pytest.mark.parametrize("seed", range(3))
def test_a_draw_divides_each_users_items_whichever_others_are_in_the_batch(monkeypatch, seed):
    monkeypatch.setattr(sampling, "MOST_ITEMS", 20)
    random = np.random.default_rng(seed)
    lists = [np.sort(random.choice(99, random.integers(1, 30), replace=False)) for _ in range(200)]
    own = Ragged.of_lengths(list(map(len, lists)), np.concatenate(lists))

    def drawn(users, step=0):
        draws = sampling.StepDraws((seed, step))
        parts = sampling.divide(users, sampling.some_items(own, users, draws), own.take(users), 0.4, draws)
        return [[set(part[row : row + 1].values) for part in parts] for row in range(len(users))]

    everyone = drawn(np.arange(200))
    for items, (history, targets) in zip(map(set, lists), everyone, strict=True):
        assert targets and not history & targets and len(history) <= 20
        assert history | targets == items if len(items) <= 20 else history | targets <= items
    assert sum(len(targets) for _, targets in everyone) == pytest.approx(0.6 * len(own.values), rel=0.1)
    assert drawn(np.array([7, 3])) == [everyone[7], everyone[3]]
    assert drawn(np.arange(200), step=1) != everyone


def test_the_run_is_the_same_on_two_ranks_and_through_a_restart(ranks, featured, tmp_path):
    settings, alone = featured
    unbroken = ranks.train(2, settings, run__dir=tmp_path / "unbroken")
    assert unbroken["digest"] == alone["digest"]
    assert unbroken["loss"] == pytest.approx(alone["loss"], rel=1e-3)
    assert unbroken["metrics"] == pytest.approx(alone["metrics"], abs=0.01)
    ranks.train(2, settings, run__dir=tmp_path / "run", train__max_steps=13, eval__keep="last")
    resumed = ranks.train(2, settings, run__dir=tmp_path / "run", eval__keep="last")
    assert (resumed["resumed_from"], resumed["digest"]) == (13, unbroken["digest"])
    assert weight_bytes(tmp_path / "run" / "model") == weight_bytes(tmp_path / "unbroken" / "model") != {}


@pytest.mark.parametrize(("name", "size"), [("plain", 1), ("featured", 3)])
def test_it_matches_the_unsharded_reference(ranks, request, tmp_path, name, size):
    steady = {"optimizer.eps": 0.01, "train.batch_size": USERS - 1}  # one rank of three has the rest of an epoch
    plan = Plan.of(load_config(request.getfixturevalue(name)[0], steady))
    plan = prepare(plan, run_here, Location.of(tmp_path))
    trained = run_without_folder(TrainBriefly(3), plan, execute_locally if size == 1 else ranks.executor(size))
    checks = list(compare_with_reference(plan, 3, trained))
    assert "tables.items" in {check.name for check in checks}
    assert [check for check in checks if not check.error < 1e-2] == []


@pytest.mark.parametrize("name", ["plain", "featured"])
def test_the_exported_graph_recommends_as_the_model_does(request, tmp_path, name):
    run = request.getfixturevalue(name)[1]["run_dir"]
    cli("export", run, "-o", tmp_path / "model.onnx", "--top-k", 5)
    model, rows = rayrec.load(run), {"user": [3, 9999, 4], "history": [[], ["b1"], ["b7"]]}
    inputs = model.onnx_inputs(rows)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    items, scores = session.run(None, inputs | {"excluded": inputs["history"]})
    expected = model.predict(rows, 5, exclude_seen=True)
    np.testing.assert_allclose(scores, expected["scores"].to_pylist(), rtol=1e-4)
    assert model.task.vocabulary.original_ids(items[:, 0]).to_pylist() == [
        own[0] for own in expected["items"].to_pylist()
    ]


def test_compare_pairs_the_users(plain, featured, tmp_path):
    settings, result = plain
    weak = train(settings, train__max_steps=1, run__dir=tmp_path / "weak")
    compared = cli_json("compare", weak["run_dir"], featured[1]["run_dir"], settings["data"]["valid"], "--gate")
    assert (compared["verdict"], compared["metric"], compared["groups"]) == ("better", "recall@20", USERS)
    assert compared["metrics"]["recall@20"]["a"] == pytest.approx(weak["metrics"]["recall@20"])
    assert "popular_recall@20" in Path(result["run_dir"], "report.html").read_text()


def test_a_warm_start_keeps_vectors_and_histories_and_adds_new_ones(featured, tmp_path):
    settings, result = featured
    today = pd.DataFrame({"user": [1, 1, 9000, 9000], "item": [f"b{BOOKS + 9}", "brand-new", "b2", "b10"]})
    data = settings["data"] | {"train": save(today, tmp_path / "today.csv")}
    train(
        settings | {"data": data},
        train__init_from=result["run_dir"],
        checkpoint__at_start=True,
        run__dir=tmp_path / "run",
    )
    before, after = rayrec.load(result["run_dir"]), rayrec.load(tmp_path / "run" / "checkpoints" / "step-000000000")
    np.testing.assert_allclose(*(vectors(model.embed({"user": [2, 3]})) for model in (before, after)), atol=1e-6)
    everything = pd.concat([pd.read_csv(settings["data"]["train"]), today])
    assert seen_by(after, [1, 2, 9000]) == {user: items_by_user(everything)[user] for user in (1, 2, 9000)}
    assert len(after.task.items) == BOOKS + NEW_BOOKS + 1


def test_init_drafts_a_config_that_checks_and_learns(tmp_path):
    rows = library.loans().rename(columns={"user": "customer_id", "item": "isbn"})
    books = save(library.books().assign(title=lambda rows: "about " + rows["item"]), tmp_path / "books.csv")
    joins = f"data.joins.books={{path: {books}, key: isbn, side_key: item}}"
    config = tmp_path / "draft.yaml"
    cli("init", save(rows, tmp_path / "loans.csv"), "--task", "retrieval", "-o", config, "--set", joins)
    features = load_config(config).features
    assert (features.user, features.item) == ("customer_id", "isbn")
    assert list(features.item_features.fields) == ["books_genre", "books_tags"]
    assert "Not used: day" in config.read_text()
    report = cli("check", config, "--strict")
    assert "3,840 pairs of 320 users and 160 items" in report and "160 rows of 64" in report
    assert train(config, train__max_steps=40, run__dir=tmp_path / "run")["metrics"]["recall@20"] > 0.7
    assert "which column holds the item" in cli(
        "init", save(rows.rename(columns={"isbn": "x"}), tmp_path / "b.csv"), "--task", "retrieval", code=2
    )


def test_check_warns_of_validation_that_cannot_be_found(plain, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(to_yaml(plain[0]))
    copy = save(pd.read_csv(plain[0]["data"]["train"])[:99], tmp_path / "copy.csv")
    assert "100% of its pairs are in training too" in cli("check", config, f"data.valid={copy}", "--strict", code=1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"features.user_features.fields.x.columns": "item"}, "depend on the column item, which names the item"),
        ({"features.user_features.fields.x.columns": "books.genre"}, "depend on the column item"),
        ({"features.item_features.fields.club.columns": "genre"}, "both towers have a field named club"),
        ({"data.valid": "last:1d"}, "needs features.time"),
        ({"data.valid": "after:2030-01-01", "features.time": "day"}, "holds out no row"),
        ({"data.valid": "after:2020-01-01", "features.time": "day"}, "leaves nothing to train on"),
        ({"data.sample": 0.5}, "for click models"),
    ],
)
def test_refusals(featured, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        rayrec.train(featured[0], changes | {"run.dir": tmp_path}, local=True)


def test_bad_rows_are_counted_and_compare_needs_them_to_be_the_same(plain, tmp_path):
    settings, result = plain
    run, lenient = result["run_dir"], ("--set", "data.max_bad_rows=5")
    rows = pd.read_csv(settings["data"]["valid"], dtype=str).assign(other=lambda rows: rows["item"])
    rows.loc[0, "user"] = rows.loc[1, "other"] = None
    file = save(rows, tmp_path / "rows.csv")
    assert cli_json("eval", run, file, *lenient)["rows"]["rejected"] == 1
    assert cli_json("compare", run, run, file, *lenient)["rows"]["rejected"] == 1
    other = rayrec.load(run, overrides=["features.item=other"])
    with pytest.raises(UserError, match="Only one of the two models can read"):
        rayrec.compare(run, other, file, overrides=["data.max_bad_rows=5"], local=True)


def test_a_row_without_an_id_is_bad(plain, tmp_path):
    data = {"train": str(write(tmp_path / "a.csv", ["user,item", "1,a", "1,b", ",b", "2,", "2,a"]))}
    with pytest.raises(UserError, match="line 4, column user: the id is missing"):
        train(plain[0] | {"data": data}, run__dir=tmp_path / "run")
    result = train(plain[0] | {"data": data}, data__max_bad_rows=2, run__dir=tmp_path / "run")
    assert result["rows"]["rejected"] == 2
    assert seen_by(rayrec.load(result["run_dir"]), [1, 2]) == {1: {"a", "b"}, 2: {"a"}}
