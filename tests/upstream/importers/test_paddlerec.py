"""What each key of PaddleRec's YAML becomes, and imported jobs that run."""

import copy
import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import xxhash
import yaml

from rayrec.cli import main
from rayrec.config.loading import merge
from rayrec.upstream.importers.paddlerec import schema
from tests.upstream.importers.conftest import of

# Lists are written here by their entries' names, so that a dotted key can change one.
SRGNN = {
    "workspace": "w",
    "mode": ["fit", "score"],
    "dataset": {
        "a": {"batch_size": 10, "data_path": "{workspace}/a", "data_converter": "{workspace}/reader.py"},
        "b": {"batch_size": 50, "data_path": "{workspace}/b", "data_converter": "{workspace}/evaluate_reader.py"},
    },
    "hyper_parameters": {
        "optimizer": {"class": "Adam", "learning_rate": 0.02, "decay_steps": 3, "decay_rate": 0.1, "l2": 1e-5},
        "sparse_feature_number": 41,
        "sparse_feature_dim": 16,
        "corpus_size": 405,
        "gnn_propogation_steps": 1,
    },
    "runner": {
        "fit": {"class": "train", "epochs": 4, "save_checkpoint_interval": 2, "save_checkpoint_path": "increment"},
        "score": {"class": "infer", "init_model_path": "increment/1"},
    },
    "phase": {"one": {"model": "{workspace}/model.py", "dataset_name": "a"}},
}
SLOTS = {"sparse_slots": "click 1 2", "dense_slots": "dense_feature:2"}
DNN = SRGNN | {
    "dataset": {name: {"batch_size": 20, "data_path": f"{{workspace}}/{name}"} | SLOTS for name in "ab"},
    "hyper_parameters": {
        "optimizer": {"class": "Adam", "learning_rate": 0.02},
        "sparse_feature_number": 50,
        "sparse_feature_dim": 4,
        "fc_sizes": [8],
    },
    "runner": merge(SRGNN["runner"], {"fit.phases": ["one"], "score.phases": ["two"]}),
    "phase": SRGNN["phase"] | {"two": {"model": "{workspace}/model.py", "dataset_name": "b"}},
}
PIPE = {"batch_size": 20, "data_path": "raw", "data_converter": "{workspace}/benchmark_reader.py"}
H, O, FIT = "hyper_parameters.", "hyper_parameters.optimizer.", "runner.fit."  # noqa: E741


def scaled(workers):
    return {
        "cluster.workers": workers,
        "train.batch_size": 10 * workers,
        "schedule.decay_steps": 3 * (405 // (10 * workers)),
    }


SETTINGS = [
    (SRGNN, {"workspace": "v"}, {"data.train": ["~/v/a"]}),
    (SRGNN, {"dataset.a.batch_size": 100}, {"train.batch_size": 100, "schedule.decay_steps": 12}),
    (SRGNN, {"dataset.a.data_path": "x"}, {"data.train": ["~/x"]}),
    (SRGNN, {O + "class": "SGD"}, {"optimizer.name": "sgd"}),
    (SRGNN, {O + "learning_rate": "1e-4"}, {"optimizer.lr": 1e-4}),
    (SRGNN, {O + "decay_steps": 5}, {"schedule.decay_steps": 200}),
    (SRGNN, {O + "decay_rate": 0.5}, {"schedule.factor": 0.5}),
    (SRGNN, {O + "l2": 0.1}, {"optimizer.weight_decay": 0.1}),
    (SRGNN, {H + "sparse_feature_number": 9}, {"features.max_items": 8}),
    (SRGNN, {H + "sparse_feature_dim": 9}, {"model.dim": 9}),
    (SRGNN, {H + "corpus_size": 99}, {"schedule.decay_steps": 27}),
    (SRGNN, {H + "corpus_size": None}, {"schedule.decay_steps": None, "schedule.decay_epochs": 3}),
    (SRGNN, {H + "gnn_propogation_steps": 2}, {"model.steps": 2}),
    (SRGNN, {FIT + "epochs": 9}, {"train.epochs": 9}),
    (SRGNN, {FIT + "device": "GPU"}, {"cluster.device": "cuda"}),
    (SRGNN, {FIT + "device": "gpu", FIT + "selected_gpus": "0,3"}, {"cluster.device": "cuda"} | scaled(2)),
    (SRGNN, {FIT + "class": "local_cluster_train", FIT + "worker_num": 4}, scaled(4)),
    (SRGNN, {FIT + "print_interval": 9}, {"train.log_every": 9}),
    (SRGNN, {FIT + "init_model_path": "earlier"}, {"train.init_from": "~/earlier"}),
    (SRGNN, {FIT + "save_checkpoint_interval": 1}, {"checkpoint.every_epochs": 1}),
    (SRGNN, {FIT + "save_checkpoint_path": "out"}, {"run.dir": "~/out/fit"}),
    (SRGNN, {FIT + "save_inference_interval": 3, FIT + "save_inference_path": "x"}, {"checkpoint.every_epochs": 1}),
    (SRGNN, {FIT + "save_step_interval": 7, FIT + "save_step_path": "x"}, {"checkpoint.every": 7}),
    (SRGNN, {"phase.one.thread_num": 3}, {"cluster.threads": 3}),
    (DNN, {"phase.one.dataset_name": "b"}, {"data.train": ["~/w/b"]}),
    (DNN, {FIT + "phases": ["two", "one"]}, {"data.train": ["~/w/a", "~/w/b"]}),
    (DNN, {H + "fc_sizes": [3, 2]}, {"model.mlp": [3, 2]}),
    (DNN, {H + "sparse_feature_number": 9}, {"features.sparse.rows": [9]}),
    (DNN, {H + "sparse_feature_dim": 9}, {"embeddings.dim": 9}),
    (DNN, {O + "class": "Adagrad"}, {"optimizer.name": "adagrad", "embeddings.optimizer.name": "adagrad"}),
    (DNN, {O + "learning_rate": 1}, {"optimizer.lr": 1, "embeddings.optimizer.lr": 1}),
    (
        DNN,
        {"dataset.a.sparse_slots": "y u", "dataset.b.sparse_slots": "y u", H + "sparse_inputs_slots": 2},
        {"features.label": "y", "features.sparse.columns": ["u"]},
    ),
    (
        DNN,
        {"dataset.a.dense_slots": "v:[1,2] u:1", "dataset.b.dense_slots": "v:3", H + "dense_input_dim": 3},
        {"features.dense.columns": ["v[0]", "v[1]", "u[0]"], "features.vectors": ["v", "u"]},
    ),
]
RUNTIME = {
    "dataset.a.type": "QueueDataset",
    O + "strategy": "async",
    H + "distributed_embedding": 1,
    FIT + "save_inference_feed_varnames": ["x"],
    FIT + "save_inference_fetch_varnames": ["y"],
    FIT + "fleet_mode": "ps",
    FIT + "server_num": 2,
    FIT + "distribute_strategy": "geo",
}
MISTAKES = [
    (SRGNN, {"phase.one.model": "{workspace}/mine.py"}, "phase.one.model: ~/w/mine.py is unknown"),
    (DNN, {"workspace": "PaddleRec/models/rank/fibinet"}, "fibinet/model.py is unknown"),
    (DNN, {"workspace": "paddlerec.models.rank.fibinet"}, "workspace is paddlerec.models.rank.fibinet"),
    (SRGNN, {"dataset.b.data_converter": "mine.py"}, "dataset.b.data_converter: mine.py is unknown"),
    (DNN, {"dataset.a.data_converter": "reader.py"}, "reader.py is unknown"),
    (DNN, {"dataset.a.sparse_slots": ""}, "needs either sparse_slots or a data_converter"),
    (DNN, {"dataset.a.dense_slots": "v"}, "should read name:13"),
    (DNN, {H + "sparse_inputs_slots": 27}, "sparse_inputs_slots is 27, but dataset.a gives 3"),
    (DNN, {H + "dense_input_dim": 13}, "dense_input_dim is 13, but dataset.a gives 2"),
    (DNN, {O + "adam_lazy_mode": False}, "updates the DNN's table lazily"),
    (DNN, {FIT + "phases": ["one", "two"], "dataset.b.batch_size": 3}, "differ in batch size"),
    (SRGNN, {H + "fc_sizes": [3]}, "either gnn_propogation_steps or fc_sizes"),
    (SRGNN, {H + "gnn_propagation_steps": 1}, "Did you mean hyper_parameters.gnn_propogation_steps?"),
    (SRGNN, {FIT + "epoch": 1}, "Unknown key runner.fit.epoch. Did you mean runner.fit.epochs?"),
    (SRGNN, {FIT + "class": "online"}, "runner.fit.class: Input should be"),
    (SRGNN, {"dataset.c": {"data_path": "x"}}, "dataset.c.batch_size: it is not set"),
    (SRGNN, {"mode": "fitt"}, "mode: fitt is no runner (fit, score). Did you mean fit?"),
    (SRGNN, {"phase.one.dataset_name": "b"}, "would train on the test data"),
    (SRGNN, {"runner.score.init_model_path": "increment/0"}, "fit does not save epoch 0. It saves [1, 3]"),
    (SRGNN, {"runner.score.init_model_path": "."}, "not those of other frameworks"),
]


def written(base, changes={}):  # noqa: B006
    document = copy.deepcopy(merge(base, changes))
    for section in ("dataset", "runner", "phase"):
        document[section] = [{"name": name} | entry for name, entry in document[section].items()]
    Path("job.yaml").write_text(yaml.safe_dump(document))
    return "job.yaml"


def scoring(epoch, data="~/w/b"):
    return ["eval", f"~/increment/fit/checkpoints/epoch-{epoch}", data, "--config", "imported/score.yaml"]


def test_every_key_changes_its_setting(rayrec_import):
    for job, keys, changes in SETTINGS:
        base = rayrec_import("paddlerec", written(job))
        assert rayrec_import("paddlerec", written(job, keys)).changes_from(base) == of("fit", changes), keys
    base, changed = (rayrec_import("paddlerec", written(SRGNN, keys)) for keys in ({}, RUNTIME))
    assert changed[:2] == base[:2] and all(map(changed.reports, RUNTIME))
    assert rayrec_import("paddlerec", written(SRGNN, {"dataset.b.batch_size": 7})).changes_from(base) == {
        "score:eval.batch_size": 7
    }


FITTING = ["train", "imported/fit.yaml"]
EXPORT = {FIT + "save_inference_interval": 3, FIT + "save_inference_path": "out"}
NAMED = {FIT + "save_inference_feed_varnames": ["x"], FIT + "save_inference_fetch_varnames": ["y"]}
COMMANDS = [
    ({}, [FITTING, scoring(2)]),
    ({"mode": "score"}, [scoring(2)]),
    ({"dataset.b.data_path": "x"}, [FITTING, scoring(2, "~/x")]),
    ({"runner.score.init_model_path": "./increment/"}, [FITTING, scoring(2), scoring(4)]),
    ({"runner.score.phases": "one"}, [FITTING, scoring(2, "~/w/a")]),
    ({"mode": "fit", FIT + "runner_result_dump_path": "r"}, [[*FITTING, "--json", ">", "~/r"]]),
    ({"mode": "fit"} | EXPORT, [FITTING]),
    (
        {"mode": "fit"} | EXPORT | NAMED,
        [FITTING, *(["export", scoring(epoch + 1)[1], "-o", f"~/out/{epoch}/model.onnx"] for epoch in (2, 3))],
    ),
]


def test_runners_become_commands(rayrec_import):
    for keys, commands in COMMANDS:
        assert rayrec_import("paddlerec", written(SRGNN, keys)).commands == commands, keys


def test_no_key_is_left_untried():
    tried = {key.rpartition(".")[2] for _, keys, _ in [*SETTINGS, *MISTAKES] for key in keys}
    tried |= {key.rpartition(".")[2] for keys in [RUNTIME, *(keys for keys, _ in COMMANDS)] for key in keys}
    sections = (schema.Document, schema.Dataset, schema.HyperParameters, schema.Optimizer, schema.Runner, schema.Phase)
    keys = {field.alias or name for section in sections for name, field in section.model_fields.items()}
    assert keys - tried == {"dataset", "hyper_parameters", "optimizer", "runner", "phase"}


def test_mistakes_are_named(rayrec_import):
    for job, keys, message in MISTAKES:
        assert message in rayrec_import("paddlerec", written(job, keys), code=2), keys
    assert not Path("imported").exists()


def test_code_that_may_be_the_users_own_is_not_swapped(rayrec_import):
    for folder in ("w", "PaddleRec/models/recall/gnn"):
        Path(folder).mkdir(parents=True)
        Path(folder, "model.py").write_text("class Model: ...")
    assert "add --stock-code" in rayrec_import("paddlerec", written(SRGNN), code=2)
    assert "add --stock-code" in rayrec_import("paddlerec", "job.yaml", "--workspace", "data", code=2)
    for options in (["--stock-code"], ["--workspace", "PaddleRec/models/recall/gnn"]):
        assert "its own version of PaddleRec's SR-GNN" in rayrec_import("paddlerec", "job.yaml", *options).comments


def test_test_data_is_not_trained_on_by_default(rayrec_import):
    imported = rayrec_import("paddlerec", written(SRGNN, {"phase.two": DNN["phase"]["two"]}))
    assert imported.settings["fit:data.train"] == ["~/w/a"] and imported.commands[1] == scoring(2)


def write_sessions(folder, count, seed):
    """The next item is always the one after the last."""
    starts = np.random.default_rng(seed).integers(1, 38, count)
    Path(folder).mkdir(parents=True)
    Path(folder, "part.txt").write_text("".join(f"{a},{a + 1}\t{a + 2}\n" for a in starts))


def test_srgnn_trains_scores_each_epoch_exports_and_warm_starts(rayrec_import):
    onnxruntime = pytest.importorskip("onnxruntime")
    write_sessions("w/a", 405, 0)
    write_sessions("w/b", 77, 1)
    more = {"class": "train", "init_model_path": "increment/3", "runner_result_dump_path": "results/more.json"}
    keys = {"mode": ["fit", "score", "more"], "runner.more": more, FIT + "save_inference_path": "out"} | NAMED
    keys |= {"runner.score": {"init_model_path": "increment", "runner_result_dump_path": "results/score.json"}}
    rayrec_import("paddlerec", written(SRGNN, keys), "--run", "--local")
    assert sorted(path.name for path in Path("increment/fit/checkpoints").iterdir()) == [
        "step-000000082",
        "step-000000164",
    ]
    _, late = (json.loads(line) for line in Path("results/score.json").read_text().splitlines())
    assert late["rows"]["read"] == 77 and late["metrics"]["mrr@20"] > 0.95
    first_loss = json.loads(Path("increment/fit/metrics.jsonl").read_text().splitlines()[0])["loss"]
    assert json.loads(Path("results/more.json").read_text())["loss"] < first_loss / 3
    assert onnxruntime.InferenceSession("out/3/model.onnx").get_outputs()


def test_more_items_than_the_table_has_are_refused(rayrec_import):
    write_sessions("w/a", 405, 0)
    job = written(SRGNN, {H + "sparse_feature_number": 39})
    assert "39 items" in rayrec_import("paddlerec", job, "--run", "--local", code=2)


def test_the_reference_config_trains(rayrec_import, shared_data):
    for split in ("train", "test"):
        Path("w/data", split).mkdir(parents=True)
        Path("w/data", split, "part.txt").symlink_to(shared_data / "formats/paddle-gnn/train.txt")
    imported = rayrec_import(
        "paddlerec", shared_data.parent / "upstream/paddlerec-srgnn.yaml", "--workspace=w", "--run", "--local"
    )
    assert imported.settings["train_runner:schedule.decay_steps"] == 3 * 71_947
    assert json.loads(Path("increment/train_runner/result.json").read_text())["epochs"] == 2
    offered = (
        "rayrec eval ~/increment/train_runner/checkpoints/epoch-1 ~/w/data/test --config imported/infer_runner.yaml"
    )
    assert offered in imported.comments


def test_the_dnn_learns_from_slot_text(rayrec_import):
    Path("w").mkdir()
    for seed, name in enumerate("ab"):
        ids = np.random.default_rng(seed).integers(1, 25, (400, 2)).tolist()
        lines = (
            f"click:{a % 2} dense_feature:0.5 dense_feature:0.{b} x:9 1:{a}" + (f" 2:{b + 25}" if b > 3 else "")
            for a, b in ids
        )
        Path("w", name).write_text("\n".join(lines))
    keys = {"runner.score.runner_result_dump_path": "score.json", "runner.score.init_model_path": "increment/3"}
    rayrec_import("paddlerec", written(DNN, keys), "--run", "--local")
    assert json.loads(Path("score.json").read_text())["metrics"]["auc"] > 0.95


def test_the_pipe_reader_gives_paddlerecs_ids(rayrec_import):
    Path("raw").write_text(
        "".join("\t".join([str(row % 2), *["7"] * 13, *[f"{row:x}"] * 26]) + "\n" for row in range(60))
    )
    job = DNN | {"dataset": {"a": PIPE, "b": PIPE}}
    rayrec_import(
        "paddlerec",
        written(job, {H + "sparse_feature_number": 1_000_001, H + "sparse_feature_dim": 1}),
        "--run",
        "--local",
    )
    with pytest.raises(SystemExit):
        main(["encode", "imported/fit.yaml", "raw", "-o", "rows.parquet"])
    row = pq.read_table("rows.parquet").to_pylist()[11]
    assert row["ids"] == [xxhash.xxh32_intdigest(b"%db" % column) % 1_000_001 for column in range(14, 40)]
    assert row["dense"][:2] == pytest.approx([7 / 20, 10 / 603])


def test_paddlerecs_own_slot_file_trains(rayrec_import, shared_data):
    dataset = {
        "batch_size": 20,
        "data_path": str(shared_data / "formats/paddle-slot"),
        "dense_slots": "dense_feature:13",
    }
    dataset["sparse_slots"] = " ".join(["click", *map(str, range(1, 27))])
    keys = {H + "sparse_feature_number": 1_000_001, H + "sparse_feature_dim": 1, H + "sparse_inputs_slots": 27}
    job = written(DNN | {"dataset": {"a": dataset, "b": dataset}}, keys | {"mode": "fit"})
    rayrec_import("paddlerec", job, "--run", "--local")
    result = json.loads(Path("increment/fit/result.json").read_text())
    num_lines = len((shared_data / "formats/paddle-slot/criteo_sample_train.txt").read_text().splitlines())
    assert result["rows"]["trained"] == 4 * num_lines
