import csv
import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

import rayrec
from rayrec.checking.check import check_config
from rayrec.cli.drafting import check, init
from rayrec.cli.scoring import predict
from rayrec.config.loading import load_config
from rayrec.errors import UserError
from rayrec.inspection import sampling
from rayrec.tasks.click.drafting.estimates import Diversity
from tests.writers import WRITERS

ROWS = 3000


def log(rows=ROWS, seed=0):
    """No name gives a role away, but for the history's."""
    random = np.random.default_rng(seed)
    items = random.choice(10**6, 300, replace=False)
    item = random.integers(0, 300, rows)
    clicks = (random.random(rows) < np.where(item % 3 == 0, 0.6, 0.1)).astype(int)
    words = ["cheap", "red", "shoes", "for", "the", "winter", "with", "laces", "and", "soles"]

    def joined(values, separator, most):
        return [separator.join(map(str, random.choice(values, random.integers(0, most)))) for _ in range(rows)]

    return {
        "": list(range(rows)),
        "y": clicks.tolist(),
        "when": [str(time) for time in np.datetime64("2026-03-01T00:00:00") + np.arange(rows) * 60],
        "article": items[item].tolist(),
        "counter": (random.geometric(0.1, rows) - 1).tolist(),
        "bell": random.normal(50_000, 9000, rows).astype(int).tolist(),
        "real": [round(value, 3) if value > -1 else "" for value in random.normal(size=rows).tolist()],
        "coded": random.choice(500, 40, replace=False)[random.zipf(1.5, rows) % 40].tolist(),
        "even": random.integers(1, 200, rows).tolist(),
        "hexed": [f"{value}e{value % 7}0" for value in random.integers(10_000, 10_050, rows)],
        "padded": [f"{value:05}" for value in random.geometric(0.1, rows)],
        "town": random.choice(["New York", "Paris, Texas", "Rio de Janeiro"], rows).tolist(),
        "topics": joined(["a", "b", "c", "d", "e"], "|", 4),
        "recent": joined(items, " ", 6),
        "place": [str(vector) for vector in random.normal(size=(rows, 3)).round(2).tolist()],
        "blurb": [" ".join(random.choice(words, 8)) for _ in range(rows)],
        "same": ["web"] * rows,
        "token": [random.bytes(8).hex() for _ in range(rows)],
        "dwell": (clicks * random.uniform(1, 60, rows)).round(1).tolist(),
    }


def save(path, columns, header=True, **dialect):
    path.parent.mkdir(parents=True, exist_ok=True)
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt", newline="") as file:
        csv.writer(file, **dialect).writerows([list(columns)] * header + list(zip(*columns.values(), strict=True)))
    return path


def only(columns, *names):
    return {name: columns[name] for name in names}


def drafted(data, folder, label="y", **options):
    init([str(data)], label, str(folder / "draft.yaml"), **options)
    return load_config(folder / "draft.yaml")


def trained(config, folder):
    return rayrec.train(config, {"run.dir": str(folder / "run"), "run.tensorboard": False}, local=True)


def test_each_column_gets_its_role_and_the_draft_learns(tmp_path, capsys):
    config = drafted(save(tmp_path / "log.csv", log()), tmp_path)
    features, fields = config.features, config.features.fields
    assert features.dense.columns == ["counter", "bell", "real", "place[0]", "place[1]", "place[2]"]
    assert features.dense.flag_missing
    singles = {name for name, field in fields.items() if field.holds == "one" and field.ids == "hashed"}
    assert singles == {"article", "coded", "even", "hexed", "padded", "town"}
    assert (fields["topics"].holds, fields["topics"].separator, fields["topics"].table) == ("bag", "|", None)
    assert (fields["recent"].holds, fields["recent"].separator, fields["recent"].table) == ("history", " ", "article")
    assert (features.time, config.data.valid) == ("when", ["after:2026-03-02T16:00:00"])  # minute 2,400 of 3,000
    text = (tmp_path / "draft.yaml").read_text()
    for name, reason in {
        "column1": "pandas",
        "blurb": "free",
        "same": "every",
        "token": "twice",
        "dwell": "AUC",
    }.items():
        assert reason in text.partition(f"Left out: {name}:")[2].splitlines()[0]
    assert "dwell" in capsys.readouterr().err
    assert trained(config, tmp_path)["metrics"]["auc"] > 0.68


@pytest.mark.parametrize("name", ["jsonl", "tfrecord", "ofrecord", "parquet"])
def test_lists_in_other_formats(tmp_path, name):
    random, columns = np.random.default_rng(0), only(log(400), "y", "article")
    lengths = random.integers(1, 5, 400)
    columns |= {
        "tags": [random.integers(0, 30, length).tolist() for length in lengths],
        "strengths": [random.random(length).tolist() for length in lengths],
        "v": random.random((400, 4)).tolist(),
        "slots": (random.integers(0, 9, (400, 3)) + np.array([0, 1000, 2000])).tolist(),
    }
    if name == "parquet":
        pq.write_table(pa.table(columns), tmp_path / "log")
    else:
        (tmp_path / "log").write_bytes(WRITERS[name](pa.table(columns).to_pylist()))
    config = drafted(tmp_path / "log", tmp_path)
    assert config.features.dense.columns == [f"v[{at}]" for at in range(4)]
    assert config.features.fields["slots"].columns == [f"slots[{at}]" for at in range(3)]
    assert (config.features.fields["tags"].holds, config.features.fields["tags"].weights) == ("bag", "strengths")
    assert not check_config(config).errors


@pytest.mark.parametrize("label", ["no", "y>1", "l1..l2", "7"])
def test_names_stay_text(tmp_path, label):
    names = ["a.b", "a_b", "x: y", "a1..a3", "v[0]", "null", "12", "1e3", "# c", "*s", "buckets", "größe", "\x1b[2J"]
    names += ["two\nrun: {dir: elsewhere}", "a\u2028b", 'say "{hi}"', "space", "<<"]
    random = np.random.default_rng(0)
    columns = {label: random.integers(0, 2, 200)} | {name: random.choice(["p", "q", "r"], 200) for name in names}
    amounts = {f"n {name}": random.random(200) for name in names} | {"b1..b3": random.random(200)}
    pq.write_table(pa.table(columns | amounts | {"gone\nseed: 5": [1] * 200}), tmp_path / "log.parquet")
    config = drafted(tmp_path / "log.parquet", tmp_path, label)
    assert {name.strip() for name in config.build_task().inputs.encoder().columns} == {*columns, *amounts}
    assert (config.seed, config.run.dir) == (0, None)
    report = check_config(config)
    assert not report.errors and "\x1b" not in str(report) + (tmp_path / "draft.yaml").read_text()


def test_a_file_without_a_header_and_with_an_unusual_separator(tmp_path):
    path = save(tmp_path / "log.txt.gz", only(log(), "y", "real", "article"), header=False, delimiter="~")
    config = drafted(path, tmp_path, "clicked", sets=["data.separator='~'"])
    assert (config.data.columns, config.data.separator) == (["clicked", "column2", "column3"], "~")
    assert config.features.dense.columns == ["column2"] and not check_config(config).errors


def test_numbers_alone_make_a_model(tmp_path):
    config = drafted(save(tmp_path / "log.csv", only(log(), "y", "place")), tmp_path)
    assert len(config.build_task().fields.all) == 3


def test_a_rare_label_is_on_both_sides(tmp_path):
    for seed in range(5):
        columns = only(log(100, seed), "y", "article")
        columns["y"] = np.random.default_rng(seed).permutation([1] * 3 + [0] * 97).tolist()
        config = drafted(save(tmp_path / "log.csv", columns), tmp_path, force=True)
        assert not [text for text in check_config(config).warnings if "every sampled row" in text]


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ("artikle", "no column artikle. Did you mean article.*\n.*look like labels: y"),
        ("town", "cannot be the label.*0 or 1.*--label 'town==(New York|Paris, Texas|Rio de Janeiro)'"),
        ("town==Rome", "false in all 3,000 rows.*Its values are.*Rio de Janeiro"),
        (["y", "Y"], "y is given twice"),
        (None, "with --label. These look like labels: y.\n.*--task session"),
        ("counter>=0", "true in all 3,000 rows"),
    ],
)
def test_a_wrong_label(tmp_path, label, message):
    with pytest.raises(UserError, match=message):
        drafted(save(tmp_path / "log.csv", only(log(), "y", "article", "counter", "town")), tmp_path, label)
    assert not (tmp_path / "draft.yaml").exists()


def test_nothing_is_overwritten_unasked(tmp_path, capsys):
    path, out = save(tmp_path / "logs" / "log.csv", only(log(), "y", "article")), tmp_path / "mine.yaml"
    out.write_text("mine")
    for data, target, force, message in [
        (path, out, False, "exists already"),
        (path, path, True, "the data itself"),
        (path.parent, path.parent / "c.yaml", True, "read as data"),
    ]:
        with pytest.raises(UserError, match=message):
            init([str(data)], "y", str(target), force)
    assert out.read_text() == "mine"
    init([str(path)], "y", "-")
    init([str(path)], "y", str(out), force=True)
    printed = capsys.readouterr().out
    assert printed.startswith(out.read_text()) and f"rayrec check {out}\n" in printed


def test_a_large_sorted_input_is_sampled_all_over(tmp_path, monkeypatch):
    """The head alone would show one user, one day and no click."""
    monkeypatch.setattr(sampling, "SAMPLE_BYTES", 2**16)
    at = np.arange(60_000)
    columns = {"y": (at > 2000) * (at % 3 == 0) * 1, "user": at // 4, "ts": 1_700_000_000 + 10 * at}
    config = drafted(save(tmp_path / "log.csv", columns), tmp_path)
    assert 0.5 < config.features.fields["user"].rows / 100_000 <= 1
    assert 0.06 < (columns["ts"] >= config.data.holdout.after).mean() < 0.14
    distinct = (tmp_path / "draft.yaml").read_text().partition("perhaps ")[2].split()[0]
    assert int(distinct.replace(",", "")) == pytest.approx(15_000, rel=0.2)
    packed = drafted(save(tmp_path / "log.csv.gz", columns), tmp_path, force=True)
    assert packed.data.valid == ["last:10%"]  # its end was not seen


def test_columns_of_only_some_files_are_left_out(tmp_path):
    save(tmp_path / "logs/day=1/a.csv", only(log(), "y", "article", "real"))
    (tmp_path / "logs/day=2").mkdir()
    rows = pa.table(only(log(50), "y", "article")).to_pylist()
    (tmp_path / "logs/day=2/b.jsonl").write_text("\n".join(map(json.dumps, rows)))
    config = drafted(tmp_path / "logs", tmp_path)
    assert set(config.build_task().inputs.encoder().columns) == {"y", "article", "day"}


@pytest.mark.parametrize(
    "ids",
    [
        lambda random, count: random.integers(0, 30_000, count),
        lambda random, count: random.zipf(1.2, count),
        lambda random, count: random.zipf(2, count),
        lambda random, count: random.integers(0, 12, count),
        lambda random, count: np.arange(count),
    ],
)
def test_distinct_ids_are_extrapolated_within_a_factor_of_two(ids):
    every = ids(np.random.default_rng(0), 1_000_000)
    estimate = Diversity.of(every[:20_000], np.arange(20_000) % 32).distinct(50)
    assert 0.5 < estimate / len(np.unique(every)) < 2


@pytest.mark.parametrize(
    ("data", "label", "rows", "least_auc"),
    [
        ("avazu/sample.csv", "click", 10_000, 0.66),
        ("taobao/train.csv", "clk", 100, 0),
        ("criteo/train", "label", 27_000, 0.73),
    ],
)
def test_real_logs_need_no_edit(shared_data, tmp_path, data, label, rows, least_auc):
    config = drafted(shared_data / data, tmp_path, label)
    check(str(tmp_path / "draft.yaml"))
    assert trained(config, tmp_path)["metrics"]["auc"] >= least_auc
    predict(str(tmp_path / "run"), [str(shared_data / data)], str(tmp_path / "scores.parquet"))
    scores = pq.read_table(tmp_path / "scores.parquet")["score"].to_numpy()
    assert len(scores) == rows and 0.01 < scores.mean() < 0.35
    if label == "clk":
        history = yaml.safe_load((tmp_path / "draft.yaml").read_text())["features"]["fields"]["click_sequence"]
        assert history == {"holds": "history", "separator": "^", "table": "adgroup_id"}


def test_common_spellings_get_no_nonsense_roles(tmp_path):
    random = np.random.default_rng(0)
    with (tmp_path / "a.csv").open("w") as file:
        csv.writer(file).writerows(
            [["y", "cost", "sum", "when", "member", "hour", "place"]]
            + [
                [
                    at % 3 // 2,
                    r"\N" if at % 5 == 0 else random.random(),
                    f"{at * 37:,}",
                    f"03/{1 + at % 28}/2024 10:30",
                    at % 2 == 0,
                    20030100 + at // 24 * 100 + at % 24,
                    at % 7,
                ]
                for at in range(600)
            ]
        )
    init([str(tmp_path / "a.csv")], "y", str(tmp_path / "a.yaml"))
    config = load_config(tmp_path / "a.yaml")
    assert {"cost", "member"} <= set(config.features.dense.columns)
    assert not {"sum", "when"} & config.features.fields.keys()
    assert not check_config(config).errors
