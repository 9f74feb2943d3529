import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rayrec
from rayrec import UserError, plugins
from rayrec.config.loading import load_config
from rayrec.distributed.process_group import ProcessGroup
from rayrec.errors import Diverged
from rayrec.runtime.process import computing
from rayrec.tasks.registry import TASKS
from rayrec.training.step import TrainStep
from tests.commands import cli_json
from tests.helpers import SMALL, assert_same_arrays, lines, read_jsonl, scores, table, train, write
from tests.tasks.retrieval import library

VARIANTS = {
    "itself": {"model": SMALL["model"] | {"self_interaction": True, "dropout": 0.1}},
    "cat": {"model": {"interaction": "cat", "bottom_mlp": [5], "top_mlp": [16]}},
    "no dense values": {
        "model": SMALL["model"],
        "features.dense.columns": [],
        "data.columns": ["label", "I1..I3", "C1..C5"],
    },
    "stacked": {"model": {"name": "dcn_v2", "rank": 4, "structure": "stacked", "mlp": [16]}},
    "dynamic": {"model": SMALL["model"], "features.sparse.ids": "dynamic"},
    "bf16": {"model": SMALL["model"], "train.precision": "bf16"},
}
# Every built-in model is under contract. Plug-ins are left out, since other tests register some.
REGISTERED = [
    (task, model) for task in TASKS if task not in plugins.registry.tasks for model in TASKS[task].model_types
]
# These settings keep a model small. A model that is not named here is tested with its defaults.
SMALL_MODELS = {
    "dlrm": SMALL["model"],
    **{name: {"mlp": [16]} for name in ("dnn", "wide_deep", "deepfm", "dcn_v2", "din")},
    "mmoe": {"expert_mlp": 16, "tower_mlp": 8},
    **{name: {"dim": 16} for name in ("srgnn", "causal_attention", "sasrec", "hstu")},
    "transformer": {"dim": 32, "heads": 2, "feed_forward": 32, "encoder_layers": 1, "decoder_layers": 1},
}


def click_problem(settings, folder):
    """The settings of a problem that any model of the task can learn, and a test of whether the metrics show that."""
    overrides = {"data.train": "synthetic:20000:7"}
    return settings | overrides, lambda metrics: metrics["auc"] > 0.62  # five standard errors above chance


def session_problem(settings, folder):
    runs = [" ".join(str((start + at) % 200) for at in range(5)) for start in range(200)]
    data = {"train": str(write(folder / "train.txt", runs * 10)), "valid": str(write(folder / "valid.txt", runs))}
    overrides = {"data": data, "optimizer.lr": 0.01, "train": {"batch_size": 64, "epochs": 2}}
    return overrides, lambda metrics: metrics["hr@20"] > 0.8  # chance gives 0.1


def retrieval_problem(settings, folder):
    return library.plain(folder), lambda metrics: metrics["recall@20"] > 0.7  # chance gives 0.13


def seq2seq_problem(settings, folder):
    random = np.random.default_rng(0)
    for name, count in (("train", 640), ("valid", 30)):
        sentences = [" ".join(random.permutation(list("abcdef"))[: random.integers(1, 5)]) for _ in range(count)]
        write(folder / f"{name}.en", sentences)
        write(folder / f"{name}.de", [sentence.upper() for sentence in sentences])
    overrides = {
        "data": {"train": str(folder / "train"), "valid": str(folder / "valid")},
        "features": {"source": "en", "target": "de", "max_length": 8, "vocabulary.kind": "words"},
        "optimizer.lr": 0.01,
        "train": {"batch_size": 32, "epochs": 6},
        "eval.each_epoch": False,
    }
    return overrides, lambda metrics: metrics["perplexity"] < 2  # ignoring the source gives about 5


PROBLEMS = {
    "click": click_problem,
    "session": session_problem,
    "retrieval": retrieval_problem,
    "seq2seq": seq2seq_problem,
}


def steps_saved(settings):
    return sorted(int(path.name[5:]) for path in Path(settings["run.dir"], "checkpoints").iterdir())


def validations(settings):
    return [line for line in read_jsonl(Path(settings["run.dir"], "metrics.jsonl")) if "auc" in line]


@pytest.mark.parametrize(("task", "model"), REGISTERED)
def test_every_model_learns_and_survives_saving(settings, tmp_path, task, model):
    problem, has_learned = PROBLEMS[task](settings, tmp_path)
    choice = {"task": task, "model": {"name": model} | SMALL_MODELS.get(model, {})}
    result = train(problem | choice, run__dir=tmp_path / "run", run__tensorboard=False)
    assert has_learned(result["metrics"]), result["metrics"]
    scored = cli_json("eval", result["run_dir"], *load_config(problem | choice).data.valid)
    assert scored["metrics"] == pytest.approx(result["metrics"], rel=1e-4)
    if task == "click":
        auc = roc_auc_score(table(700, 1)["label"], scores(result["run_dir"]))
        assert auc == pytest.approx(result["metrics"]["auc"], abs=1e-4)


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_of_click_models_learn_and_survive_saving(settings, name):
    result = train(settings | VARIANTS[name], data__train="synthetic:20000:7")
    assert result["metrics"]["auc"] > 0.62  # five standard errors above chance
    assert roc_auc_score(table(700, 1)["label"], scores(result["run_dir"])) == pytest.approx(
        result["metrics"]["auc"], abs=1e-4
    )


def test_the_run_folder(settings, capsys):
    result = train(settings, train__log_every=20, run__tensorboard=True, data__test=settings["data.valid"])
    folder, shown = Path(settings["run.dir"]), capsys.readouterr()
    assert json.loads((folder / "result.json").read_text()) == result
    assert (result["steps"], result["rows"]) == (47, {"read": 3000, "trained": 3000, "rejected": 0})
    assert result["test_metrics"] == result["metrics"]
    assert load_config(folder / "config.yaml").train.log_every == 20
    assert [line["step"] for line in read_jsonl(folder / "metrics.jsonl")] == [20, 40, 47, 47]
    board = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("train/loss")] == [20, 40, 47]
    assert board.Scalars("valid/auc")[0].value == pytest.approx(result["metrics"]["auc"])
    assert (shown.out, shown.err.count("rows/s"), "train.log_every=20" in shown.err) == ("", 3, True)


def test_without_a_folder_each_start_makes_its_own(settings, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    folders = {train(settings, run__dir=None, train__max_steps=1)["run_dir"] for _ in range(2)}
    assert folders == set(map(str, (tmp_path / "runs").iterdir()))
    assert len(folders) == capsys.readouterr().err.count("to resume   rayrec train") == 2


def test_early_stopping_keeps_and_tests_the_best(settings):
    result = train(settings, train__epochs=30, eval__every=20, eval__patience=4, data__test=settings["data.valid"])
    aucs = [line["auc"] for line in validations(settings)]
    assert (result["stopped_early"], np.argmax(aucs)) == (True, len(aucs) - 5)
    assert result["metrics"]["auc"] == result["test_metrics"]["auc"] == max(aucs)
    assert roc_auc_score(table(700, 1)["label"], scores(settings["run.dir"])) == pytest.approx(max(aucs), abs=1e-5)
    assert result["model_step"] in steps_saved(settings)


def test_validation_on_some_batches(settings):
    result = train(settings, eval__max_batches=2, eval__batch_size=100)
    expected = roc_auc_score(table(700, 1)["label"][:200], scores(settings["run.dir"])[:200])
    assert result["metrics"]["auc"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("checkpoint", "expected"),
    [
        ({"every": 30, "every_epochs": None, "at_start": True, "keep": 9}, [0, 30, 60, 90, 100]),
        ({"keep": 9}, [47, 94, 100]),
        ({"every": 10, "keep": 3}, [90, 94, 100]),
        ({"every_minutes": 1e-9, "keep": 3}, [98, 99, 100]),
    ],
)
def test_when_checkpoints_are_made(settings, checkpoint, expected):
    assert train(settings, checkpoint=checkpoint, train__max_steps=100, data__valid=None)["metrics"] == {}
    assert steps_saved(settings) == expected


def test_a_checkpoint_after_each_validation(settings):
    train(settings, eval__every=15, checkpoint={"after_eval": True, "keep": 9})
    assert steps_saved(settings) == [line["step"] for line in validations(settings)] == [15, 30, 45, 47]


def test_starting_from_other_weights(settings, tmp_path):
    first = train(settings)["run_dir"]
    second = train(settings, run__dir=tmp_path / "b", train__init_from=first, checkpoint__at_start=True, seed=5)
    np.testing.assert_array_equal(scores(tmp_path / "b" / "checkpoints" / "step-000000000"), scores(first))
    assert second["steps"] == 47
    with pytest.raises(UserError, match=r"features\.dense\.scale=log"):
        train(settings, run__dir=tmp_path / "c", train__init_from=first, features__dense__scale="none")


def test_the_model_compiles_as_one_graph(settings, tmp_path, monkeypatch):
    compile_for_real = torch.compile
    # A break in the graph would only be slow, so it is made an error here. Tracing alone shows it, without Inductor.
    monkeypatch.setattr(
        torch, "compile", lambda model, options: compile_for_real(model, backend="aot_eager", fullgraph=True)
    )
    train(settings, train__compile=True)
    train(settings, run__dir=tmp_path / "eager")
    np.testing.assert_allclose(scores(settings["run.dir"]), scores(tmp_path / "eager"), atol=1e-4)


@pytest.mark.skipif(not shutil.which(os.environ.get("CXX", "g++")), reason="Inductor needs a C++ compiler")
def test_inductor_trains_as_eager_does(settings, tmp_path):
    # One shape of batch and no validation, so that there is only one graph to build.
    small = settings | {"data.valid": None, "train.max_steps": 10}
    with torch.profiler.profile() as profile:
        train(small, train__compile=True)
    assert any("CompiledFxGraph" in event.name for event in profile.events())  # how Inductor's code is called
    train(small, run__dir=tmp_path / "eager")
    np.testing.assert_allclose(scores(settings["run.dir"]), scores(tmp_path / "eager"), atol=1e-4)


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_a_loss_that_is_not_finite_changes_no_weight(kernels):
    config = load_config(SMALL)
    rows = config.build_task().inputs.encoder().encode(table(64))[0]

    def everything():
        arrays = (
            train_step.network.tables.collections["ids"].shard.store.arrays
            | train_step.network.model.state_dict()
            | train_step.dense.state()
        )
        return {name: tensor.numpy().copy() for name, tensor in arrays.items()}

    with computing(kernels=kernels):
        train_step = TrainStep.fresh(config, ProcessGroup())
        assert train_step.step(rows, 0)().targets == 64
        before = everything()
        assert np.isnan(train_step.step(rows | {"label": rows["label"] * np.nan}, 1)().loss)
        assert np.isnan(train_step.step(rows, 2)().loss)  # a GPU's host learns of it a step late
    assert_same_arrays(everything(), before)


def test_divergence_ends_the_run_on_every_rank(ranks, settings):
    with pytest.raises(Diverged, match="not finite at step"):
        ranks.train(2, settings, optimizer={"name": "sgd", "lr": 1e20})
    assert not Path(settings["run.dir"], "model").exists()


def test_bad_rows_are_counted_once_over_ranks_and_epochs(ranks, settings, tmp_path):
    rows = lines(2000)
    rows[10], rows[1500], rows[1999] = "7" + rows[10][1:], "1\t2", rows[1999] + "\tx"
    settings["data.train"] = str(write(tmp_path / "rows.tsv", rows))
    with pytest.raises(UserError, match="more bad rows than data.max_bad_rows=2"):
        ranks.train(2, settings, data__max_bad_rows=2)
    result = ranks.train(2, settings, data__max_bad_rows=3, train__epochs=2)
    assert result["rows"] == {"read": 4000, "trained": 3994, "rejected": 3}
    written = read_jsonl(Path(settings["run.dir"], "rejected.jsonl"))
    assert [(row["line"], row["column"]) for row in written] == [(11, "label"), (1501, "I2"), (2000, "C5")]
    assert [row["text"] for row in written] == [rows[10], rows[1500], rows[1999]]


def test_refusals_before_training_leave_nothing_behind(settings, tmp_path):
    ratings = write(tmp_path / "ratings.tsv", ["4" + row[1:] for row in lines(5)])
    for inputs, message in ((None, "not set"), (tmp_path / "no", "does not exist"), (ratings, "not a binary label")):
        with pytest.raises(UserError, match=message):
            train(settings, data__train=inputs)
    assert not Path(settings["run.dir"]).exists()


def test_a_folder_of_the_users_is_not_overwritten(settings):
    mine = write(Path(settings["run.dir"], "config.yaml"), ["seed: 1"])
    with pytest.raises(UserError, match="would be overwritten"):
        train(settings)
    assert mine.read_text() == "seed: 1\n"


def test_dynamic_tables_create_nothing_when_scoring(settings):
    train(settings, features__sparse__ids="dynamic")
    model = rayrec.load(settings["run.dir"])
    shard = model.network.tables.collections["ids"]
    assert shard.num_rows == sum(len(set(table(3000)[f"C{field}"].to_pylist())) for field in range(1, 6))
    before, row = shard.num_rows, table(1).to_pylist()[0]
    unseen = model.predict([row | {"C1": "never seen"}, row | {"C1": 2**64 - 5}, row])["score"].to_pylist()
    assert (unseen[0] == pytest.approx(unseen[1]), unseen[0] != unseen[2], shard.num_rows) == (True, True, before)


def test_criteo_sample_reaches_its_auc(criteo, tmp_path):
    data = {"data.train": criteo / "train", "data.valid": criteo / "valid", "run.dir": tmp_path}
    assert rayrec.train("criteo-sample", data, local=True)["metrics"]["auc"] > 0.745
