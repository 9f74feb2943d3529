from pathlib import Path

import pytest

from rayrec import UserError
from rayrec.training.config_file import SHIPPED, load_config, to_yaml
from rayrec.training.schedule import ScheduleConfig


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_configs_build_and_survive_being_written(path, tmp_path):
    config = load_config(path.stem)
    assert sum(value.numel() for value in config.build_task().build_model().parameters()) > 0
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
        ("a: " + "[" * 5000, "not valid"),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 10}]\n" for n in range(9)), "100,000 values"),
        ("#" * 2**21, "larger than"),
    ],
    ids=range(7),
)
def test_bad_files_are_refused(tmp_path, text, message):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "config.yaml")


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
    rate = ScheduleConfig(warmup_steps=10, decay_start=30, decay_steps=20).rate
    assert [rate(step) for step in (0, 5, 10, 30, 40, 50, 99)] == [0, 0.5, 1, 1, 0.25, 0, 0]
