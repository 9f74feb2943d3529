"""What each flag of OneFlow's DLRM becomes, and imported jobs that run."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rayrec.config.loading import load_config
from rayrec.upstream.importers.oneflow import Flags
from tests import writers
from tests.upstream.importers.conftest import of

BASE = "--data_dir d --data_part_num 1 --eval_data_part_num 1 --embedding_type Embedding"
KEEP_ALL = {"checkpoint.keep": 1_000_000, "checkpoint.every_minutes": None}
CHANGES = {
    "--bottom_mlp 8,4": {"model.bottom_mlp": [8, 4]},
    "--top_mlp 7": {"model.top_mlp": [7]},
    "--interaction_type dot": {"model.interaction": "dot"},
    "--interaction_itself": {"model.self_interaction": True},
    "--num_dense_fields 2": {"features.dense.columns": ["dense_fields[0]", "dense_fields[1]"]},
    "--num_sparse_fields 1": {"features.sparse.columns": ["deep_sparse_fields[0]"]},
    "--embedding_type OneEmbedding": {
        "features.sparse.ids": "dynamic",
        "features.sparse.rows": [100_003],
        "features.sparse.shared": False,
    },
    "--vocab_size 99": {"features.sparse.rows": [99]},
    "--embedding_vec_size 4": {"embeddings.dim": 4},
    "--dataset_format onerec": {
        "data.format": "onerec",
        "data.train": ["~/d/train/*.onerec"],
        "data.valid": ["~/d/val/*.onerec"],
    },
    "--data_dir e": {"data.train": ["~/e/train/part-0"], "data.valid": ["~/e/val/part-0"]},
    "--data_part_num 2": {"data.train": ["~/d/train/part-0", "~/d/train/part-1"]},
    "--eval_data_part_num 2": {"data.valid": ["~/d/val/part-0", "~/d/val/part-1"]},
    "--data_part_name_suffix_length 3": {"data.train": ["~/d/train/part-000"], "data.valid": ["~/d/val/part-000"]},
    "--batch_size 32": {"train.batch_size": 32},
    "--batch_size_per_proc 32": {"train.batch_size": 32},
    "--batch_size_per_proc 8 --batch_size 32": {"train.batch_size": 32, "cluster.workers": 4},
    "--batch_size_per_proc 8 --batch_size 32 --nnodes 2": {"train.batch_size": 16, "cluster.workers": 2},
    "--eval_batch_size 32": {"eval.batch_size": 32},
    "--eval_batch_size_per_proc 8 --nproc_per_node 2": {"eval.batch_size": 16, "cluster.workers": 2},
    "--max_iter 5": {"train.max_steps": 5},
    "--learning_rate 24": {"optimizer.lr": 24, "embeddings.optimizer.lr": 24},
    "--warmup_batches 0": {"schedule.warmup_steps": 0},
    "--decay_start 3000": {"schedule.decay_start": 3000},
    "--decay_batches 9": {"schedule.decay_steps": 9},
    "--loss_print_every_n_iter 3": {"train.log_every": 3},
    "--eval_interval 7": {"eval.every": 7},
    "--eval_interval -1": {"eval.every": None, "data.valid": None},
    "--eval_batchs 2": {"eval.max_batches": 2},
    "--eval_batchs 0 --eval_after_training": {"eval.max_batches": None, "data.valid": None},
    "--eval_after_training": {"data.test": ["~/d/val/part-0"]},
    "--model_load_dir earlier": {"train.init_from": "~/earlier"},
    "--model_save_dir out": {"run.dir": "~/out/noname_test"},
    "--model_save_dir=": {"run.dir": "~/imported/noname_test"},
    "--save_initial_model": {"checkpoint.at_start": True} | KEEP_ALL,
    "--save_model_after_each_eval": {"checkpoint.after_eval": True} | KEEP_ALL,
    "--ddp": {"embeddings.replicate_below": 1_603_617},
    "--execution_mode graph": {"train.compile": True},
    "--nproc_per_node 4": {"cluster.workers": 4},
    "--nnodes 3 --nproc_per_node 2": {"cluster.workers": 6},
}
RUNTIME = ["--node_rank", "--master_addr", "--master_port"]
TINY = (
    "--bottom_mlp 8,4 --top_mlp 8 --embedding_vec_size 4 --interaction_type dot --num_dense_fields 2 "
    "--num_sparse_fields 3 --batch_size 50 --max_iter 60 --learning_rate 1 --warmup_batches 5 --eval_interval 30 "
    "--eval_batch_size 100 --data_dir d --data_part_num 2 --eval_data_part_num 1 --data_part_name_suffix_length 5 "
    "--run --local"
)


def test_every_flag_changes_its_setting(rayrec_import):
    base = rayrec_import("oneflow", *BASE.split())
    for flags, changes in CHANGES.items():
        changed = rayrec_import("oneflow", *BASE.split(), *flags.split())
        assert changed.changes_from(base) == of("noname_test", changes), flags
    for flag in RUNTIME:
        changed = rayrec_import("oneflow", *BASE.split(), flag, "1")
        assert changed.settings == base.settings and changed.reports(flag)
    named = rayrec_import("oneflow", *BASE.split(), "--test_name", "../a b")
    assert named.settings["_a_b:run.dir"] == "~/checkpoint/_a_b"
    assert named.commands == [["train", "imported/_a_b.yaml"]]
    tried = {flags.split()[0] for flags in CHANGES} | {*RUNTIME, "--test_name"}
    assert tried >= {f"--{name}" for name in Flags.model_fields}


def test_flags_and_defaults_are_upstreams(shared_data):
    source = (shared_data.parent / "upstream" / "oneflow-dlrm-flags.txt").read_text()
    flags = dict(re.findall(r"""add_argument\(\s*["']--(\w+)["'](.*?)\)""", source, re.DOTALL))
    assert set(Flags.model_fields) - set(flags) == {"nnodes", "nproc_per_node", *(flag[2:] for flag in RUNTIME)}
    defaults = {name: re.search(r'default=("[^"]*"|[^,\s]+)', rest) for name, rest in flags.items()}
    given = {name: found[1].strip('"') if found else False for name, found in defaults.items()}
    assert (
        Flags(**{name: None if text == "None" else text for name, text in given.items()}).model_dump()
        == Flags().model_dump()
    )


def test_the_rate_follows_upstreams_formula(rayrec_import):
    rayrec_import("oneflow", "--warmup_batches=4", "--decay_start=10", "--decay_batches=8")
    rates = list(map(load_config("imported/noname_test.yaml").schedule.lr_scale, range(25)))
    assert rates == pytest.approx(
        [t / 4 if t < 4 else 1 if t <= 10 else max(0, 1 - (t - 10) / 8) ** 2 for t in range(25)]
    )


def test_a_whole_launch_line_is_taken(rayrec_import):
    line = "python3 -m oneflow.distributed.launch --nproc_per_node 8 \\\n  dlrm/train.py --max_it 7 --vocab_size 5"
    for words in ([line], line.replace("\\", "").split()):
        imported = rayrec_import("oneflow", *words)
        assert imported.settings.items() >= of("noname_test", {"cluster.workers": 8, "train.max_steps": 7}).items()
        assert imported.reports("--vocab_size")


def write_parts(form, random):
    for name, count in (("train/part-00000", 600), ("train/part-00001", 400), ("val/part-00000", 300)):
        ids = random.integers(10, size=(count, 3)) + np.array([0, 10, 20])
        dense = random.integers(9, size=(count, 2)).tolist()
        rows = [
            {"labels": int(own[1] % 2), "dense_fields": values, "deep_sparse_fields": own, "wide_sparse_fields": [1, 2]}
            for own, values in zip(ids.tolist(), dense, strict=True)
        ]
        path = Path("d", name if form == "ofrecord" else f"{name}.{form}")
        path.parent.mkdir(parents=True, exist_ok=True)
        if form == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), path)
        else:
            path.write_bytes(writers.WRITERS[form](rows))


@pytest.mark.parametrize(
    ("form", "table"),
    [("ofrecord", "OneEmbedding"), ("ofrecord", "Embedding --ddp"), ("onerec", "Embedding"), ("parquet", "Embedding")],
)
def test_a_job_imports_and_learns(rayrec_import, form, table):
    write_parts(form, np.random.default_rng(0))
    saving = "--save_initial_model --save_model_after_each_eval --eval_after_training --vocab_size 30 --max_iter 120"
    rayrec_import("oneflow", *f"{TINY} {saving} --dataset_format {form} --embedding_type {table}".split())
    result = json.loads(Path("checkpoint/noname_test/result.json").read_text())
    assert result["rows"]["trained"] == 6000 and result["test_metrics"]["auc"] > 0.95
    steps = sorted(int(path.name[5:]) for path in Path("checkpoint/noname_test/checkpoints").iterdir())
    assert steps == [0, 30, 60, 90, 120]


def test_synthetic_rows_train_and_warm_start(rayrec_import):
    flags = f"{TINY} --dataset_format synthetic --embedding_type Embedding --vocab_size 500 --max_iter 3".split()
    rayrec_import("oneflow", *flags)
    rayrec_import("oneflow", *flags, "--test_name=again", "--model_load_dir=checkpoint/noname_test")
    assert json.loads(Path("checkpoint/again/result.json").read_text())["steps"] == 3


def test_only_the_numbered_parts_are_read(rayrec_import):
    write_parts("ofrecord", np.random.default_rng(0))
    flags = ["oneflow", *BASE.split(), "--data_part_name_suffix_length=5", "--data_part_num"]
    assert rayrec_import(*flags, 1).settings["noname_test:data.train"] == ["~/d/train/part-00000"]
    assert rayrec_import(*flags, 2).settings["noname_test:data.train"] == ["~/d/train"]
    assert "~/d/train has no part-00002. See --data_part_num (3)" in rayrec_import(*flags, 3, code=2)


def test_no_file_is_written_over_unasked(rayrec_import):
    rayrec_import("oneflow", force=False)
    rayrec_import("oneflow", force=False)
    before = Path("imported/noname_test.yaml").read_text()
    assert "add --force" in rayrec_import("oneflow", "--max_iter=3", force=False, code=2)
    assert Path("imported/noname_test.yaml").read_text() == before


def test_the_output_is_a_script_that_keeps_names_as_text(rayrec_import, capsys):
    from rayrec.cli import main

    folder = "it's $(touch x)\ntouch y"
    with pytest.raises(SystemExit):
        main(["import", "oneflow", "-o", folder, "--local"])
    script = 'rayrec() { printf "%s|" "$@"; }\n' + capsys.readouterr().out
    shown = subprocess.run(["sh", "-c", script], capture_output=True, text=True)
    assert shown.stdout == f"train|{folder}/noname_test.yaml|--local|"
    assert [path.name for path in Path().iterdir()] == [folder]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--learning_rat3 1", "--learning_rat3 is no flag of OneFlow's DLRM. Did you mean --learning_rate?"),
        ("python wdl.py", "wdl.py is neither"),
        ("--max_iter", "--max_iter: expected one argument"),
        ("--max_iter many", "max_iter: Input should be a valid integer"),
        ("--top_mlp 4,,2", "top_mlp: "),
        ("--eval_batch 3", "ambiguous"),
        ("--interaction_type fused", "interaction_type: Input should be 'dot' or 'cat'"),
        ("--interaction_type dot --embedding_vec_size 3", "bottom_mlp must end in embeddings.dim (3)"),
        ("--batch_size 10 --batch_size_per_proc 20", "does not divide"),
        ("--model_load_dir .", "not those of other frameworks"),
    ],
)
def test_mistakes_are_named(rayrec_import, flags, message):
    assert message in rayrec_import("oneflow", *flags.split(), code=2)
    assert not Path("imported").exists()
