"""The importer of OneFlow's DLRM (Oneflow-Inc/models, January 2022), from its command line."""

import argparse
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from rayrec.config.loading import check_section
from rayrec.errors import UserError, did_you_mean
from rayrec.settings import MAX_COLUMNS, Settings
from rayrec.storage import Location
from rayrec.upstream.importers.job import KEEP_EVERY_CHECKPOINT, RUNTIME, Job, files_in, model_path

_Widths = Annotated[list[PositiveInt], BeforeValidator(lambda text: text.split(","))]
_NumParts = Annotated[PositiveInt, Field(le=100_000)]
_LAUNCH_WORD = re.compile(r"(.*/)?(python[\d.]*|train\.py)|-[mu]|oneflow\.distributed\.launch")
_MAX_SYNTHETIC_ROWS = 2**24
_PART_FLAGS = ("data_part_num", "eval_data_part_num", "data_part_name_suffix_length")


class Flags(Settings):
    """The flags of train.py, with OneFlow's defaults. The last five are its launcher's."""

    bottom_mlp: _Widths = [512, 256, 128]
    top_mlp: _Widths = [1024, 1024, 512, 256]
    interaction_type: Literal["dot", "cat"] = "cat"
    interaction_itself: bool = False
    num_dense_fields: Annotated[NonNegativeInt, Field(le=MAX_COLUMNS)] = 13
    num_sparse_fields: Annotated[PositiveInt, Field(le=MAX_COLUMNS)] = 26
    embedding_type: Literal["OneEmbedding", "Embedding"] = "OneEmbedding"
    vocab_size: PositiveInt = 1_603_616
    embedding_vec_size: PositiveInt = 128
    dataset_format: Literal["ofrecord", "onerec", "parquet", "synthetic"] = "ofrecord"
    data_dir: str = "/dataset/wdl_ofrecord/ofrecord"
    data_part_num: _NumParts = 256
    eval_data_part_num: _NumParts = 256
    data_part_name_suffix_length: Annotated[int, Field(le=64)] = -1
    batch_size: PositiveInt = 16_384
    batch_size_per_proc: PositiveInt | None = None
    eval_batch_size: PositiveInt = 512
    eval_batch_size_per_proc: PositiveInt | None = None
    max_iter: PositiveInt = 30_000
    learning_rate: PositiveFloat = 1e-3
    warmup_batches: NonNegativeInt = 2750
    decay_start: NonNegativeInt = 49_315
    decay_batches: PositiveInt = 27_772
    loss_print_every_n_iter: PositiveInt = 100
    eval_interval: int = 1000
    eval_batchs: int = 20
    eval_after_training: bool = False
    model_load_dir: str = ""
    model_save_dir: str = "./checkpoint"
    save_initial_model: bool = False
    save_model_after_each_eval: bool = False
    ddp: bool = False
    execution_mode: Literal["eager", "graph"] = "eager"
    test_name: str = "noname_test"
    nproc_per_node: PositiveInt = 1
    nnodes: PositiveInt = 1
    node_rank: str = ""
    master_addr: str = ""
    master_port: str = ""


def import_oneflow(words: Sequence[str], folder: Path) -> Job:
    """A job of one training run. `words` are the flags, or the whole command line as one word."""
    flags = _parse(words)
    job = Job("OneFlow", folder)
    job.ignore(flags, ["node_rank", "master_addr", "master_port"], RUNTIME, "--")
    workers = _workers(flags)
    optimizer = {"name": "sgd", "lr": flags.learning_rate}
    settings = {
        **_data_settings(flags, job),
        **_feature_settings(flags, job),
        "model": {
            "name": "dlrm",
            "bottom_mlp": flags.bottom_mlp,
            "top_mlp": flags.top_mlp,
            "interaction": flags.interaction_type,
            "self_interaction": flags.interaction_itself,
        },
        "embeddings": {"dim": flags.embedding_vec_size, "init_range": 0.05, "optimizer": optimizer},
        "optimizer": optimizer,
        "schedule": {
            "warmup_steps": flags.warmup_batches,
            "decay_start": flags.decay_start,
            "decay_steps": flags.decay_batches,
            "power": 2,
        },
        "train": {
            "batch_size": _global_batch(flags, "batch_size", workers, job),
            "max_steps": flags.max_iter,
            "log_every": flags.loss_print_every_n_iter,
            "compile": flags.execution_mode == "graph",
            "init_from": model_path(flags.model_load_dir, "--model_load_dir") if flags.model_load_dir else None,
        },
        "eval": {
            "every": flags.eval_interval if flags.eval_interval > 0 else None,
            "each_epoch": False,
            "batch_size": _global_batch(flags, "eval_batch_size", workers, job),
            "max_batches": flags.eval_batchs if flags.eval_batchs > 0 else None,
            "keep": "last",
        },
        "checkpoint": {
            "every_epochs": None,
            "at_start": flags.save_initial_model,
            "after_eval": flags.save_model_after_each_eval,
        },
        **(KEEP_EVERY_CHECKPOINT if flags.save_initial_model or flags.save_model_after_each_eval else {}),
        "cluster.workers": workers,
        "run.dir": job.run_dir(flags.test_name, flags.model_save_dir),
    }
    job.add_training(flags.test_name, settings)
    return job


def _parse(words: Sequence[str]) -> Flags:
    """Parse flags as upstream does: `--flag=value` and unique prefixes work, and the last repeat counts."""
    parser = _FlagParser(add_help=False, argument_default=argparse.SUPPRESS)
    for name, field in Flags.model_fields.items():
        parser.add_argument(f"--{name}", action="store_true" if field.annotation is bool else "store")
    try:
        given, others = parser.parse_known_args(shlex.split(words[0].replace("\\\n", "")) if len(words) == 1 else words)
    except ValueError as error:
        raise UserError(f"The command line cannot be split into words: {error}.") from None
    known = [f"--{name}" for name in Flags.model_fields]
    for word in others:
        if word.startswith("--"):
            raise UserError(f"{word} is no flag of OneFlow's DLRM.{did_you_mean(word.partition('=')[0], known)}")
        if not _LAUNCH_WORD.fullmatch(word):
            raise UserError(f"{word} is neither a flag's value nor DLRM's train.py, the only script that rayrec knows.")
    return check_section(Flags, vars(given), list)


class _FlagParser(argparse.ArgumentParser):
    """A parser that raises where argparse would print its own usage and exit."""

    def error(self, message: str) -> NoReturn:
        raise UserError(message)


def _workers(flags: Flags) -> int:
    """The number of workers, from the launcher's flags or else from the two batch sizes."""
    if {"nproc_per_node", "nnodes"} & flags.model_fields_set:
        return flags.nproc_per_node * flags.nnodes
    if flags.batch_size_per_proc and "batch_size" in flags.model_fields_set:
        return flags.batch_size // flags.batch_size_per_proc
    return 1


def _global_batch(flags: Flags, name: str, workers: int, job: Job) -> int:
    """The batch size `name` over all workers. A size for each process takes precedence, as it does upstream."""
    size = getattr(flags, name)
    per_process = getattr(flags, f"{name}_per_proc")
    if per_process is None:
        return size
    if name in flags.model_fields_set and size != per_process * workers:
        if size % per_process:
            raise UserError(f"--{name}_per_proc {per_process} does not divide --{name} {size}.")
        job.ignore(flags, [name], f"--{name}_per_proc and {workers} workers make {per_process * workers} rows", "--")
    return per_process * workers


def _feature_settings(flags: Flags, job: Job) -> dict[str, Any]:
    synthetic = flags.dataset_format == "synthetic"
    num_dense = flags.num_dense_fields
    num_sparse = flags.num_sparse_fields
    dense = f"I1..I{num_dense}" if synthetic else f"dense_fields[0..{num_dense - 1}]"
    settings: dict[str, Any] = {
        "features.label": "labels",
        "features.dense": {"columns": dense if num_dense else [], "scale": "log"},
        "features.sparse.columns": f"C1..C{num_sparse}" if synthetic else f"deep_sparse_fields[0..{num_sparse - 1}]",
    }
    if flags.embedding_type == "OneEmbedding":
        job.ignore(flags, ["vocab_size"], "OneEmbedding has no fixed size, upstream or here", "--")
        job.ignore(flags, ["ddp"], "dense weights are always replicated, and OneEmbedding's rows sharded", "--")
        return settings | {"features.sparse.ids": "dynamic"}
    table = {"ids": "hashed" if synthetic else "integer", "shared": True, "rows": flags.vocab_size}
    replicate_below = flags.vocab_size + 1 if flags.ddp else 0
    return settings | {"features.sparse": table, "embeddings.replicate_below": replicate_below}


def _data_settings(flags: Flags, job: Job) -> dict[str, Any]:
    evaluates_during = flags.eval_batchs > 0 and flags.eval_interval > 0
    evaluates_after = flags.eval_batchs > 0 and flags.eval_after_training
    if flags.eval_batchs <= 0:
        job.ignore(flags, ["eval_after_training", "save_model_after_each_eval"], "--eval_batchs allows no batch", "--")
    if flags.dataset_format != "ofrecord":
        job.ignore(flags, _PART_FLAGS, "only OFRecord files are numbered, upstream or here", "--")
    if flags.dataset_format == "synthetic":
        job.ignore(flags, ["data_dir"], "synthetic rows need no files", "--")
        train = [f"synthetic:{min(flags.batch_size * flags.max_iter, _MAX_SYNTHETIC_ROWS)}"]
        valid = [f"synthetic:{min(flags.eval_batch_size * flags.eval_batchs, _MAX_SYNTHETIC_ROWS)}:1"]
    else:
        train = _files(flags, "train", "data_part_num")
        valid = _files(flags, "val", "eval_data_part_num") if evaluates_during or evaluates_after else []
    return {
        "data.train": train,
        "data.valid": valid if evaluates_during else None,
        "data.test": list(valid) if evaluates_after else None,
        "data.format": None if flags.dataset_format == "synthetic" else flags.dataset_format,
    }


def _files(flags: Flags, split: str, count_flag: str) -> list[str]:
    """The inputs in the subfolder `split` of the data. OFRecord parts are numbered, and `count_flag` counts them."""
    folder = Location.of(flags.data_dir) / split
    count = getattr(flags, count_flag)
    if flags.dataset_format != "ofrecord":
        return [str(folder / "*.onerec" if flags.dataset_format == "onerec" else folder)]
    names = [f"part-{str(number).zfill(flags.data_part_name_suffix_length)}" for number in range(count)]
    present = {child.name for child in folder.children()}
    if present and (missing := next((name for name in names if name not in present), None)):
        raise UserError(f"{folder} has no {missing}. See --{count_flag} ({count}) and --data_part_name_suffix_length.")
    return files_in(folder, names)
