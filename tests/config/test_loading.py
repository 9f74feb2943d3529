from pathlib import Path

import pytest

from rayrec import UserError
from rayrec.config.loading import SHIPPED, load_config, merge, to_yaml
from rayrec.optim.schedule import ScheduleConfig

ALIASES = "a0: &a0 [x,x,x,x,x,x,x,x,x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(3))


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_configs_build_and_survive_being_written(path, tmp_path):
    config = load_config(path.stem)
    task = config.build_task()
    assert sum(value.numel() for value in task.build_model().parameters()) > 0 or task.tables()
    (tmp_path / "again.yaml").write_text(to_yaml(config.as_dict()))
    assert load_config(tmp_path / "again.yaml") == config


def test_overrides_are_typed_by_the_schema():
    config = load_config(
        "demo", ["optimizer.lr=1e-2", "model.top_mlp=[8,4]", "data.valid=null", "run.dir=010", "data.train=*.tsv"]
    )
    assert (config.optimizer.lr, config.model.top_mlp, config.data.valid) == (0.01, [8, 4], None)
    assert (config.run.dir, config.data.train) == (str(Path.cwd() / "010"), [str(Path.cwd() / "*.tsv")])


def test_another_model_does_not_inherit_the_old_ones_keys():
    assert load_config("criteo-light", ["model.name=dnn", "model.mlp=32"]).model.mlp == [32]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epoch=2", "Unknown key train.epoch. Did you mean train.epochs?"),
        ("trian.epochs=2", "Did you mean train.epochs?"),
        ("epochs=2", "Did you mean train.epochs?"),
        ("model.top_mpl=[4]", "Did you mean model.top_mlp?"),
        ("features.sparse.row=4", "Did you mean features.sparse.rows?"),
        ("model.name=dlmr", "Did you mean dlrm?"),
        ("train.batch_size=0", "train.batch_size: Input should be greater than 0"),
        ("cluster.workers=two", "cluster.workers: Input should be a valid integer"),
        ("cluster.workers=[3,2]", "fewest, most"),
        ("embeddings.dim=8", "model.bottom_mlp must end in embeddings.dim"),
        ("features.sparse.rows=[1,2]", "2 values for 26 columns"),
        ("features.label=I1", "I1 is named twice"),
        ("embeddings.min_count=2", "need features.sparse.ids=dynamic"),
        ("optimizer.lr=nan", "finite"),
        ("eval.metric=acu", "no known eval.metric"),
        ("train=3", "train: expected a section"),
        ("model=3", "model: expected a section"),
        ("seed", "KEY=VALUE"),
    ],
)
def test_mistakes_are_named(override, message):
    with pytest.raises(UserError) as error:
        load_config("demo", [override])
    assert message in str(error.value)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2\n", "line 2, column 1: seed is set twice"),
        ("train:\n\tepochs: 1\n", "line 2, column 1"),
        ("- 1\n", "should hold keys"),
        ("extends: config.yaml\n", "loop"),
        ("a: " + "[" * 5000, "nests deeper than 16"),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 10}]\n" for n in range(9)), "100,000 values"),
        ("#" * 2**21, "larger than"),
        (ALIASES + "? *a3\n: 1\n", "line 5, column 3: a key should be a name"),
        ("? {a: 1}\n: 1\n", "line 1, column 3: a key should be a name"),
        (ALIASES + "".join(f"b{n}: {{<<: {{c: *a3}}}}\n" for n in range(99)), "100,000 values"),
        (
            "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n},' * 30}]}}\n" for n in range(6)),
            "100,000",
        ),
        (f"a: &a {'x' * 10_000}\nb: [{'*a,' * 1000}]", "4 MiB of text"),
        (f"a: &a {'x' * 10_000}\nb: [{'{*a : 1},' * 1000}]", "4 MiB of text"),
        ("a: &a [*a]", "line 1, column 8: this alias stands for a value that contains it"),
        ("a: &a {<<: *a}", "contains it"),
        ("? " + "a." * 3000 + "a\n: 1", "nests deeper than 16"),
        ("seed: 0x" + "f" * 5000, "line 1, column 7: a number may have at most 100 digits"),
        ("seed: " + "1:" * 5000 + "1", "at most 100 digits"),
        ("seed: !!bool x", "line 1, column 7: this is no valid bool"),
        ("seed: !!int ''", "no valid int"),
        ("seed: !!timestamp x", "no valid timestamp"),
        ("seed: 2026-13-01", "line 1, column 7: this is no valid timestamp"),
        ("features.constants: {8: a, 010: b}", "010 is set twice"),
        ('code: "a\\0.py"', "zero byte"),
        ("extends: [demo, demo]", "one config"),
        ("extends: " + "x" * 5000, "neither a file"),
        ("extends: ~no-such-user/x", "neither a file"),
        (f"data.columns: [{'a1..a9999,' * 11}]", "data.columns: its ranges stand for more than 100,000 columns"),
        ("".join(f"features.fields.f{n}.cross: a1..a9999\n" for n in range(200)), "1,000,000 values, with every range"),
        ("".join(f"train.key{n}: 1\n" for n in range(2000)), "mistakes in 1,980 more keys"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_files_are_refused(tmp_path, text, message):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "config.yaml")


def test_aliases_and_merge_keys_within_the_limits_work(tmp_path):
    text = "optimizer: &o {name: sgd, lr: 0.5}\nembeddings.optimizer: {<<: *o, lr: 0.25}\nextends: demo\n"
    (tmp_path / "config.yaml").write_text(text)
    config = load_config(tmp_path / "config.yaml")
    assert (config.optimizer.lr, config.embeddings.optimizer.name, config.embeddings.optimizer.lr) == (0.5, "sgd", 0.25)


def test_python_data_has_limits_too():
    cycle, shared = {}, [1]
    cycle["again"] = cycle
    for _ in range(10):
        shared = [shared] * 10
    for value, message in [
        (cycle, "contains itself"),
        (shared, "1,000,000 values"),
        (["x" * 2**20] * 100, "64 MiB of text"),
        (10**5000, "100 digits"),
    ]:
        with pytest.raises(UserError, match=f"The config .*{message}"):
            load_config({"seed": value})
        with pytest.raises(UserError, match=f"overrides .*{message}"):
            load_config("demo", {"seed": value})
    with pytest.raises(UserError, match="nests deeper"):
        load_config("demo", ["a." * 3000 + "a=1"])


def test_merging_changes_neither_of_its_arguments():
    base, changes = {"train": {"epochs": 1}}, {"train.epochs": 2, "data": {"valid": "a"}, "data.test": "b"}
    assert merge(base, changes) == {"train": {"epochs": 2}, "data": {"valid": "a", "test": "b"}}
    assert (base, changes["data"]) == ({"train": {"epochs": 1}}, {"valid": "a"})


@pytest.mark.parametrize("uri", ["s3://AKIA:hunter2@bucket/logs", "s3://bucket/logs?secret_key=hunter2"])
def test_credentials_in_a_uri_are_refused_without_being_repeated(uri):
    with pytest.raises(UserError, match="credentials") as error:
        load_config("demo", [f"data.train={uri}"])
    assert "hunter2" not in str(error.value)


def test_outputs_leave_a_jobs_working_directory(tmp_path, monkeypatch):
    uploaded = tmp_path / "runtime_resources" / "working_dir_files" / "_ray_pkg_1"
    uploaded.mkdir(parents=True)
    monkeypatch.chdir(uploaded)
    assert load_config("demo", ["run.dir=runs/a"]).run.dir == str(Path.home() / "rayrec" / "runs" / "a")


def test_schedule_is_oneflows():
    rate = ScheduleConfig(warmup_steps=10, decay_start=30, decay_steps=20).lr_scale
    assert [rate(step) for step in (0, 5, 10, 30, 40, 50, 99)] == [0, 0.5, 1, 1, 0.25, 0, 0]
