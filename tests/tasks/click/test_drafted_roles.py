"""The roles that `init` gives to columns which could be mistaken, and the kinds of label that it drafts."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from deltalake import write_deltalake

from rayrec.checking.check import check_config
from rayrec.config.drafting import draft_config
from rayrec.config.loading import load_config
from rayrec.errors import UserError
from tests.tasks.click.test_drafting import save, trained

ROWS = 4000


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def base(random):
    return {"y": (random.random(ROWS) < 0.3).astype(int), "shop": random.choice(list("abcdefgh"), ROWS)}


def draft_of(folder, columns, label="y", overrides=(), **dialect):
    return draft_config([str(save(folder / "log.csv", columns, **dialect))], label, overrides=overrides)


def dense(draft):
    return draft.settings["features"].get("dense", {}).get("columns", [])


def fields(draft):
    return {name: field for name, field in draft.settings["features"]["fields"].items() if name != "buckets"}


def reason_left_out(draft, name):
    return draft.text.partition(f"Left out: {name}: ")[2].partition("\n")[0]


def by_frequency(values):
    """The values as Spark's StringIndexer numbers them."""
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.argsort(np.argsort(-counts, kind="stable"))[codes]


def test_indices_are_ids_and_counts_are_numbers(tmp_path, random, base):
    counts = {
        "f1": random.geometric(0.1, ROWS) - 1,
        "f2": random.lognormal(3, 2, ROWS).astype(int),
        "f3": random.zipf(1.8, ROWS),
        "f4": random.negative_binomial(1, 0.01, ROWS),
        "f5": np.minimum(random.zipf(1.3, ROWS), 500),
    }
    popularity = 1 / np.arange(1, 50_001)
    indices = {
        "f6": by_frequency(random.zipf(1.2, ROWS)),
        "f7": by_frequency(random.geometric(0.3, ROWS)),  # by itself it is just like a count
        "f8": pd.factorize(random.zipf(1.5, ROWS))[0],
        "part": random.choice(50_000, ROWS, p=popularity / popularity.sum()),  # of a vocabulary of many more rows
        "categorical_1": random.geometric(0.1, ROWS),
        "C2": random.zipf(1.8, ROWS),
        "colourIndex": random.geometric(0.2, ROWS) - 1.0,
    }
    draft = draft_of(tmp_path, base | counts | indices)
    assert dense(draft) == list(counts) and list(fields(draft)) == ["shop", *indices]


def test_a_label_tells_an_index_from_a_count(tmp_path, random):
    code, count = random.geometric(0.15, (2, ROWS)) - 1
    y = random.random(ROWS) < 0.1 + 0.4 * (code % 2) + 0.4 * np.tanh(count / 8)
    draft = draft_of(tmp_path, {"y": y * 1, "a": code, "b": count})
    assert (list(fields(draft)), dense(draft)) == (["a"], ["b"])


def test_criteo_with_indices_for_ids(shared_data, tmp_path):
    table = pd.read_csv(shared_data / "criteo/valid/part-0.tsv", sep="\t", header=None, dtype=str).fillna("")
    columns = {f"_c{at}": by_frequency(table[at].to_numpy(str)) if at > 13 else table[at] for at in table}
    draft = draft_of(tmp_path, columns, "_c0")
    assert dense(draft) == [f"_c{at}" for at in range(1, 14)]
    assert list(fields(draft)) == [f"_c{at}" for at in range(14, 40)]


@pytest.mark.parametrize(
    ("name", "spelling"),
    [
        ("timestamp_ms", 10**3),
        ("eventTimeMicros", 10**6),
        ("ts_ns", 10**9),
        ("event_time", "%Y-%m-%d %H:%M:%S UTC"),
        ("event_time", "%Y-%m-%d %H:%M"),
        ("event_time", "%Y%m%d%H%M"),
        ("event_time", "%Y%m%d%H"),
        ("hour", "%y%m%d%H"),
    ],
)
def test_a_time_gives_the_cut_and_is_no_feature(tmp_path, base, name, spelling):
    hours = np.arange(ROWS) // 40
    if isinstance(spelling, int):
        cells = (1_709_251_200 + 3600 * hours) * spelling
    else:
        cells = (pd.Timestamp("2024-03-01") + pd.to_timedelta(hours, "h")).strftime(spelling)
    draft = draft_of(tmp_path, base | {name: cells})
    assert draft.settings["data"]["valid"] == "after:2024-03-04T08:00:00" and not draft.warnings
    assert list(fields(draft)) == ["shop"] and not dense(draft)
    config = load_config(draft.settings)
    encoder = config.build_task().inputs.encoder()
    encoder = type(encoder)(encoder.features, split_by="time")
    rows, problems = encoder.encode(pa.table(base | {name: list(map(str, cells))}))
    assert not problems and np.array_equal(rows["time"] >= config.data.holdout.after, hours >= 80)


def test_doubtful_times_are_not_guessed_silently(tmp_path, random, base):
    in_2020 = (pd.Timestamp("2020-03-01") + pd.to_timedelta(np.arange(ROWS) // 8, "h")).strftime("%y%m%d%H")
    columns = {"hour": in_2020, "x": 1_700_000_000 + np.arange(ROWS) * 9, "watch_time_ms": random.geometric(1e-5, ROWS)}
    draft = draft_of(tmp_path, base | columns)
    assert [warning.partition(":")[0] for warning in draft.warnings] == ["hour", "x"]
    assert "YYYYMMDD" in reason_left_out(draft, "hour") and dense(draft) == ["watch_time_ms"]


@pytest.mark.parametrize(
    ("folder", "valid"),
    [
        ("day={day}", "last:33%"),
        ("dt=2024-03-{day:02}", "last:1d"),
        ("year=2024/month=3/day={day}", "{root}/year=2024/month=3/day=11"),
    ],
)
def test_the_last_of_a_few_daily_folders_validates(tmp_path, base, folder, valid):
    for day in (9, 10, 11):
        save(tmp_path / "logs" / folder.format(day=day) / "part.csv", base)
    draft = draft_config([str(tmp_path / "logs")], "y")
    assert draft.settings["data"]["valid"] == valid.format(root=tmp_path / "logs")
    assert list(fields(draft)) == ["shop"] and not check_config(load_config(draft.settings)).errors


@pytest.mark.parametrize("separator", [", ", ",", " ; "])
@pytest.mark.parametrize("most", [2, 6])
def test_lists_of_phrases_are_cut_at_their_marks(tmp_path, random, base, separator, most):
    genres = ["hip hop", "jazz", "new wave", "folk rock", "drum and bass", "soul", "rhythm and blues", "punk"]
    lists = [random.choice(genres, random.integers(1, most + 1), replace=False) for _ in range(ROWS)]
    draft = draft_of(tmp_path, base | {"genres": list(map(separator.join, lists))})
    assert fields(draft)["genres"]["separator"] == separator.strip()
    encoder = load_config(draft.settings).build_task().inputs.encoder()
    rows, _ = encoder.encode(pa.table(base | {"genres": list(map(separator.join, lists))}))
    assert len(set(zip(np.concatenate(lists), rows["ids/genres"].values, strict=True))) == len(genres)


def test_formatted_numbers_are_no_ids(tmp_path, random, base):
    amounts = random.lognormal(5, 1.5, ROWS)

    def written(template, thousands=",", point="."):
        marks = str.maketrans({",": thousands, ".": point})
        return [template.format(amount).translate(marks) for amount in amounts]

    prices = {
        "dollars": written("${:,.2f}"),
        "euros": written("{:,.2f} €", ".", ","),
        "coded": written("USD {:.0f}"),
        "french": written("{:,.2f}", "\u202f", ","),
        "spaced": written("{:,.0f}", "\xa0"),
        "swiss": written("{:,.2f}", "'"),
        "german": written("{:.2f}", point=","),
        "share": written("{:.1f}%"),
    }
    pairs = [f"{first},{second}" for first, second in random.integers(1, 400, (ROWS, 2))]
    triples = [" ".join(map(str, ids)) for ids in random.integers(100, 999, (ROWS, 3))]
    draft = draft_of(tmp_path, base | prices | {"seen": pairs, "viewed": triples})
    assert list(fields(draft)) == ["shop", "seen", "viewed"] and not dense(draft)
    assert [warning.partition(": numbers with")[0] for warning in draft.warnings] == list(prices)


def test_outcomes_are_left_out_and_strong_features_stay(tmp_path, random, base):
    y = base["y"]
    bought = y * (random.random(ROWS) < 0.05)
    outcomes = {
        "purchased": bought,
        "a": np.where(bought, "yes", "no"),
        "b": bought * random.uniform(1, 90, ROWS),
        "c": np.where(bought, random.choice(["visa", "cash"], ROWS), ""),
        "d": y | (random.random(ROWS) < 0.4),
    }
    honest = {
        "likely": y ^ (random.random(ROWS) < 0.06),
        "affinity": y + random.normal(0, 0.5, ROWS),
        "is_bot": (1 - y) * (random.random(ROWS) < 0.1),
        "age": np.where(bought, 0, random.integers(1, 90, ROWS)),
        "rare": y * (np.arange(ROWS) < 12),
    }
    draft = draft_of(tmp_path, base | outcomes | honest)
    assert {*fields(draft), *dense(draft)} == {"shop", *honest}
    assert all(reason_left_out(draft, name).startswith("it implies the label") for name in ("purchased", "a", "b", "c"))
    assert reason_left_out(draft, "d").startswith("the label implies it")


@pytest.fixture
def views(random, base):
    seconds = np.where(np.isin(base["shop"], list("abc")), 900, 100) + random.normal(0, 20, ROWS)
    event = np.where(base["y"], "cart", random.choice(["view", "skip"], ROWS))
    return {"shop": base["shop"], "seconds": seconds, "event": event, "liked": np.where(seconds > 890, "yes", "no")}


def test_a_number_is_drafted_as_a_regression(tmp_path, views):
    draft = draft_of(tmp_path, views | {"minutes": views["seconds"] / 60}, "seconds")
    assert draft.settings["features"]["objective"] == "regression" and "--label 'seconds>=" in draft.warnings[0]
    assert "rank correlation" in reason_left_out(draft, "minutes")
    config = load_config(draft.settings, {"train.max_steps": 100})
    assert not check_config(config).errors
    assert trained(config, tmp_path)["metrics"]["rmse"] < views["seconds"].std() / 4


def test_an_amount_that_is_mostly_zero_is_no_flag_with_faults(tmp_path, random, base):
    paid = (random.random(ROWS) < 0.03) * random.uniform(2, 90, ROWS)
    assert draft_of(tmp_path, base | {"paid": paid}, "paid").settings["features"]["objective"] == "regression"


def test_three_values_need_the_objective(tmp_path, random, base):
    columns = base | {"grade": random.integers(0, 3, ROWS)}
    with pytest.raises(UserError, match=r"--label 'grade>=1', or add --set features.objective=regression"):
        draft_of(tmp_path, columns, "grade")
    draft = draft_of(tmp_path, columns, "grade", ["features.objective=regression"])
    assert draft.settings["features"]["objective"] == "regression" and not draft.warnings


def test_several_labels_make_an_mmoe(tmp_path, views):
    labels = ["event==cart", "liked", "seconds"]
    draft = draft_of(tmp_path, views, labels)
    features = draft.settings["features"]
    assert (features["label"], features["objective"]) == (labels, ["binary", "binary", "regression"])
    config = load_config(draft.settings, {"train.max_steps": 100})
    assert config.model.name == "mmoe" and not check_config(config).errors
    assert trained(config, tmp_path)["metrics"]["auc/liked"] > 0.8


def test_columns_that_the_user_names_get_those_roles(tmp_path, random, base):
    columns = base | {"step": np.arange(ROWS) // 40, "w": random.random(ROWS)}
    draft = draft_of(tmp_path, columns, overrides=["features.time=step", "features.weight=w", "features.group=shop"])
    features = draft.settings["features"]
    assert (features["time"], features["weight"], features["group"]) == ("step", "w", "shop")
    assert draft.settings["data"]["valid"] == "after:80" and list(fields(draft)) == ["shop"] and not dense(draft)
    with pytest.raises(UserError, match=r"drafts features\.dense itself"):
        draft_of(tmp_path, columns, overrides=["features.dense.scale=none"])


def test_a_header_of_numbers_is_known_by_the_label(tmp_path, random, base):
    draft = draft_of(tmp_path, {"y": np.where(base["y"], "t", "f"), "301": base["shop"], "302": random.random(ROWS)})
    assert (list(fields(draft)), dense(draft)) == (["301"], ["302"])
    assert not check_config(load_config(draft.settings)).errors


def test_ratings_without_a_header(tmp_path, random):
    lines = [
        f"{1 + at % 9}::{random.integers(900)}::{random.integers(1, 6)}::{965_000_000 + 99 * at}" for at in range(500)
    ]
    (path := tmp_path / "ratings.dat").write_text("\n".join(lines))
    settings = draft_config([str(path)], "rating>=4").settings
    assert settings["data"]["columns"] == ["column1..column2", "rating", "column4"]
    assert settings["features"]["time"] == "column4"
    with pytest.raises(UserError, match=r"as in --label 'column3>=\d'.*data.columns"):
        draft_config([str(path)], "clicked")


def test_libsvm_values_weigh_their_indices(tmp_path, random):
    rows = [sorted(random.choice(30, 2, replace=False)) for _ in range(200)]
    lines = [f"{at % 2} {first}:{random.random():.3} {second}:2.5" for at, (first, second) in enumerate(rows)]
    (path := tmp_path / "a.svm").write_text("\n".join(lines))
    draft = draft_config([str(path)], "label")
    field = fields(draft)["features"]
    assert (field["holds"], field["weights"], field["pooling"]) == ("bag", "features_values", "sum")
    assert not dense(draft) and not check_config(load_config(draft.settings)).errors


def test_a_delta_table_with_structs_and_side_tables_trains_as_drafted(tmp_path, random):
    user, item = random.geometric(0.1, ROWS), random.integers(0, 2000, ROWS)
    brands = random.choice(["acme", "bolt", "core"], 2000)
    seconds = 1_709_251_200 + np.arange(ROWS) * 108  # five days
    events = {
        "y": random.random(ROWS) < np.where(brands[item] == "acme", 0.7, 0.1),
        "day": pa.array(seconds // 86_400, pa.int32()).cast(pa.date32()),
        "ts": pa.array(seconds * 10**6, pa.timestamp("us")),
        "who": user,
        "item_id": item,
        "price": random.random(ROWS),
        "context": [
            {"device": device, "scrolls": 0.5 * at} for at, device in enumerate(random.choice(["a", "b"], ROWS))
        ],
    }
    write_deltalake(tmp_path / "events", pa.table(events), partition_by="day")
    items = {"id": range(2000), "brand": brands, "price": random.random(2000), "until": 1_800_000_000 + np.arange(2000)}
    items["tags"] = [f"{at % 50}|{at % 7}" for at in range(2000)]
    users = {"who": range(1, 20), "age": random.integers(18, 80, 19)}
    joins = {
        "item": {"path": str(save(tmp_path / "items.csv", items)), "key": "item_id", "side_key": "id"},
        "user": {"path": str(save(tmp_path / "users.csv", users)), "key": "who"},
    }
    draft = draft_config([str(tmp_path / "events")], "y", overrides={"data.joins": joins})
    assert (draft.settings["data"]["valid"], draft.settings["features"]["time"]) == ("last:1d", "day")
    assert dense(draft) == ["rows.price", "context.scrolls", "item.price", "user.age"]
    assert list(fields(draft)) == ["who", "item_id", "context_device", "item_brand", "item_tags"]
    assert "table" not in fields(draft)["item_tags"]
    assert len(draft.warnings) == 1 and "user has no row for the who of 1" in draft.warnings[0]
    config = load_config(draft.settings, {"train.max_steps": 100})
    assert not check_config(config).errors and trained(config, tmp_path)["metrics"]["auc"] > 0.72


def test_an_error_about_criteos_columns_says_that_they_are_defaults(tmp_path, base):
    settings = {"data.train": str(save(tmp_path / "log.csv", base)), "features.label": "y"}
    config = load_config(settings | {"features.sparse.columns": "shop"})
    with pytest.raises(UserError, match=r"no column I1[^\n]*\nBy default features.dense.columns is I1..I13, as in"):
        config.build_task().inputs.open_all(config.data, 0)


def test_a_stored_cut_of_hours_that_were_read_as_unix_times_keeps_its_rows():
    config = load_config({"data.valid": "after:2034-02-20T06:46:40", "features.time": "hour"})  # 2024030800
    assert config.data.holdout.after == pd.Timestamp("2024-03-08").timestamp()


def test_a_column_that_numbers_the_rows_is_seen_across_small_row_groups(tmp_path, base):
    pd.DataFrame(base | {"n": np.arange(ROWS)}).head(400).to_parquet(tmp_path / "log.parquet", row_group_size=5)
    assert "numbers the rows" in reason_left_out(draft_config([str(tmp_path / "log.parquet")], "y"), "n")
