"""The importer of MindSpore's ProphetNet and MASS, from their JSON config (`TransformerConfig`)."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from rayrec.config.limits import MAX_CONFIG_BYTES, check_size
from rayrec.config.loading import check_section
from rayrec.errors import UserError, did_you_mean
from rayrec.settings import Settings
from rayrec.storage import Location
from rayrec.upstream.importers.job import ANY_CASE, RUNTIME, Job, files_in, model_path

SECTIONS = ("dataset_config", "model_config", "loss_scale_config", "learn_rate_config", "checkpoint_options")
_RUNTIME_KEYS = ("dataset_sink_mode", "dataset_sink_step", "dataset_schema", "save_graphs", "ckpt_prefix")
_SCHEDULE_KEYS = {"warmup_steps", "min_lr", "decay_start_step", "decay_steps", "poly_lr_scheduler_power"}
_LOSS_SCALE_KEYS = {"loss_scale_mode", "init_loss_scale", "loss_scale_factor", "scale_window"}
_SCORING_KEYS = {
    "features.read_masks": "input_mask_from_dataset",
    "model.beam_width": "beam_width",
    "model.length_penalty": "length_penalty_weight",
    "model.max_decode_length": "max_decode_length",
    "eval.batch_size": "batch_size",
}
_PRECISIONS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_OPTIMIZERS: dict[str, dict[str, Any]] = {
    "adam": {"betas": [0.9, 0.98]},
    "momentum": {},
    "lamb": {"eps": 1e-6, "weight_decay": 0.01},
}


class Keys(Settings):
    """The keys of the JSON file, with MindSpore's defaults. Any key may stand in any section."""

    pre_train_dataset: str | None = None
    fine_tune_dataset: str | None = None
    valid_dataset: str | None = None
    test_dataset: str | None = None
    epochs: PositiveInt = 1
    batch_size: PositiveInt = 64
    accumulation_steps: PositiveInt = 1
    random_seed: NonNegativeInt = 74
    seq_length: PositiveInt = 128
    vocab_size: PositiveInt = 46_192
    input_mask_from_dataset: bool = True
    hidden_size: PositiveInt = 512
    num_hidden_layers: PositiveInt = 6
    num_attention_heads: PositiveInt = 8
    intermediate_size: PositiveInt = 4096
    hidden_act: Annotated[str, ANY_CASE] = "relu"
    max_position_embeddings: PositiveInt = 64
    ngram: NonNegativeInt = 2
    disable_ngram_loss: bool = False
    hidden_dropout_prob: NonNegativeFloat = 0.1
    attention_dropout_prob: NonNegativeFloat = 0.1
    initializer_range: PositiveFloat = 0.02
    label_smoothing: NonNegativeFloat = 0.1
    beam_width: PositiveInt = 5
    length_penalty_weight: NonNegativeFloat = 1
    max_decode_length: PositiveInt = 64
    dtype: Annotated[Literal["float32", "float16", "bfloat16"], ANY_CASE] = "float32"
    loss_scale_mode: Annotated[str, ANY_CASE] = "dynamic"
    init_loss_scale: PositiveFloat = 1024
    loss_scale_factor: PositiveFloat = 2
    scale_window: PositiveInt = 2000
    optimizer: Annotated[Literal["adam", "momentum", "lamb"], ANY_CASE] = "adam"
    lr: PositiveFloat = 1e-4
    lr_scheduler: Annotated[str | None, ANY_CASE] = ""
    min_lr: NonNegativeFloat = 1e-6
    warmup_steps: NonNegativeInt = 2000
    decay_start_step: int = -1
    decay_steps: int = 10_000
    poly_lr_scheduler_power: PositiveFloat = 1
    existed_ckpt: str | None = ""
    ckpt_path: str | None = None
    save_ckpt_steps: PositiveInt = 2000
    keep_ckpt_max: PositiveInt = 20
    dataset_sink_mode: Any = True
    dataset_sink_step: Any = 1
    dataset_schema: Any = None
    save_graphs: Any = False
    ckpt_prefix: Any = "CKPT"


def import_mindspore(path: Path, folder: Path) -> Job:
    """A job that pre-trains, fine-tunes from those weights, and scores the test set: each if its dataset is set."""
    job = Job("MindSpore", folder)
    keys = _read(path, job)
    job.ignore(keys, _RUNTIME_KEYS, RUNTIME)
    model = model_path(keys.existed_ckpt, "existed_ckpt") if keys.existed_ckpt else None
    stages = [stage for stage in ("pre_train", "fine_tune") if getattr(keys, f"{stage}_dataset")]
    if not stages and not (model and keys.test_dataset):
        raise UserError(f"{path} needs pre_train_dataset or fine_tune_dataset, or test_dataset with existed_ckpt.")
    for stage in stages:
        data = {"train": _files(keys, f"{stage}_dataset"), "valid": _files(keys, "valid_dataset")}
        run_dir = job.run_dir(stage, keys.ckpt_path)
        settings = {"task": "seq2seq", "data": data} | _training_settings(keys, job) | _scoring_settings(keys)
        job.add_training(stage, settings | {"train.init_from": model, "run.dir": run_dir})
        model = run_dir
    if model and (inputs := _files(keys, "test_dataset")):
        job.add_evaluation("test", _scoring_settings(keys), [model], inputs)
    if stages and keys.dtype != "float16" and keys.model_fields_set & _LOSS_SCALE_KEYS:
        job.notes.append(f"train.loss_scale is set, but only float16 needs it, and dtype is {keys.dtype}.")
    if not stages:
        unread = keys.model_fields_set - {"existed_ckpt", "test_dataset", *_SCORING_KEYS.values(), *_RUNTIME_KEYS}
        job.ignore(keys, sorted(unread), "nothing is trained, and the model has the shape that it was stored with")
    return job


def _read(path: Path, job: Job) -> Keys:
    """Parse and check the file, with the keys of its five sections merged."""
    with path.open("rb") as file:
        content = file.read(MAX_CONFIG_BYTES + 1)
    if len(content) > MAX_CONFIG_BYTES:
        raise UserError(f"{path} is larger than a config may be ({MAX_CONFIG_BYTES // 2**20} MiB).")
    try:
        document = json.loads(content, object_pairs_hook=_unique_keys)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
    check_size(document, str(path))
    for name in SECTIONS:
        if not isinstance(document, dict) or not isinstance(document.get(name), dict):
            near = did_you_mean(name, document.keys() - SECTIONS) if isinstance(document, dict) else ""
            raise UserError(f"{path} has no section {name}.{near}")
    job.without_effect |= {name: "it is none of the five sections" for name in document if name not in SECTIONS}
    keys = _unique_keys([pair for name in SECTIONS for pair in document[name].items()])
    return check_section(Keys, keys, lambda: list(Keys.model_fields))


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Pairs as a dict. A key may come twice only with the same value."""
    joined: dict[str, Any] = {}
    for key, value in pairs:
        if joined.setdefault(key, value) is not value and joined[key] != value:
            raise UserError(f"{key} is set twice, to different values.")
    return joined


def _files(keys: Keys, key: str) -> list[str] | None:
    """The inputs for the dataset `key`: its file, or the record files in its folder. None if it is not set."""
    if not (path := getattr(keys, key)):
        return None
    location = Location.of(path)
    if location.info().is_file or not location.exists():
        return [str(location)]
    names = [child.name for child, info in location.children().items() if info.is_file]
    names = [name for name in names if re.fullmatch(r"(?i)(?![._]).*(tf|mind)record.*(?<!\.db)", name)]
    if not names:
        raise UserError(f"{key}: {location} holds no file with tfrecord or mindrecord in its name.")
    return files_in(location, names)


def _scoring_settings(keys: Keys) -> dict[str, Any]:
    return {setting: getattr(keys, key) for setting, key in _SCORING_KEYS.items()}


def _training_settings(keys: Keys, job: Job) -> dict[str, Any]:
    if keys.max_position_embeddings < keys.seq_length:
        job.ignore(keys, ["max_position_embeddings"], "it is raised to seq_length, so that every token has a position")
    return {
        "seed": keys.random_seed,
        "features": {"vocabulary": {"kind": "ids", "size": keys.vocab_size}, "max_length": keys.seq_length},
        "model": {
            "dim": keys.hidden_size,
            "encoder_layers": keys.num_hidden_layers,
            "decoder_layers": keys.num_hidden_layers,
            "heads": keys.num_attention_heads,
            "feed_forward": keys.intermediate_size,
            "activation": keys.hidden_act,
            "max_positions": max(keys.max_position_embeddings, keys.seq_length),
            "ngram": keys.ngram,
            "ngram_loss": not keys.disable_ngram_loss,
            "dropout": keys.hidden_dropout_prob,
            "attention_dropout": keys.attention_dropout_prob,
            "init_range": keys.initializer_range,
            "label_smoothing": keys.label_smoothing,
        },
        "optimizer": {"name": keys.optimizer, "lr": keys.lr} | _OPTIMIZERS[keys.optimizer],
        "schedule": _schedule_settings(keys, job),
        "train": {
            "epochs": keys.epochs,
            "batch_size": keys.batch_size * keys.accumulation_steps,
            "accumulate": keys.accumulation_steps,
            "clip_norm": 8,
            "clip_each": True,
            "precision": _PRECISIONS[keys.dtype],
            "loss_scale": {
                "dynamic": keys.loss_scale_mode == "dynamic",
                "initial": keys.init_loss_scale,
                "factor": keys.loss_scale_factor,
                "window": keys.scale_window,
            },
        },
        "eval.keep": "last",
        "checkpoint": {
            "every": keys.save_ckpt_steps,
            "every_epochs": None,
            "every_minutes": None,
            "keep": keys.keep_ckpt_max,
        },
    }


def _schedule_settings(keys: Keys, job: Job) -> dict[str, Any]:
    """The `schedule` section. Keys that the chosen schedule does not read are reported."""
    shape: dict[str, Any]
    if keys.optimizer == "lamb":
        shape = {"decay_steps": 12_000, "power": 10}
        unread = {"lr_scheduler", "decay_start_step", "decay_steps", "poly_lr_scheduler_power"}
        reason = "lamb has a schedule of its own"
    elif keys.lr_scheduler == "isr":
        shape = {"decay": "inverse_sqrt", "decay_start": max(0, keys.decay_start_step)}
        unread = {"decay_steps", "poly_lr_scheduler_power"}
        reason = "isr has no period or power"
    elif keys.lr_scheduler == "poly":
        shape = {"decay_steps": keys.decay_steps, "power": keys.poly_lr_scheduler_power, "cycle": True}
        unread = {"decay_start_step"}
        reason = "poly decays from the end of the warm-up"
    else:
        unread = _SCHEDULE_KEYS | ({"lr_scheduler"} if keys.lr_scheduler else set())
        job.ignore(keys, sorted(unread), "the rate is constant unless lr_scheduler is isr or poly")
        return {}
    job.ignore(keys, sorted(unread), f"{reason}, upstream or here")
    if keys.min_lr > keys.lr:
        raise UserError(f"min_lr ({keys.min_lr}) is above lr ({keys.lr}).")
    return {"warmup_steps": keys.warmup_steps, "floor": keys.min_lr / keys.lr} | shape
