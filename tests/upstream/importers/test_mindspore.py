"""What each key of MindSpore's JSON becomes, and imported jobs that run."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pytest

from rayrec.config.loading import load_config
from rayrec.upstream.importers.mindspore import SECTIONS, Keys
from tests import writers
from tests.upstream.importers.conftest import of

BASE = {"fine_tune_dataset": "a.tfrecord", "lr_scheduler": "poly", "seq_length": 32, "lr": 0.5, "min_lr": 0.125}
CHANGES = [
    ({"fine_tune_dataset": "b.tfrecord"}, {"data.train": ["~/b.tfrecord"]}),
    ({"valid_dataset": "b.mindrecord"}, {"data.valid": ["~/b.mindrecord"]}),
    ({"epochs": 3}, {"train.epochs": 3}),
    ({"batch_size": 6}, {"train.batch_size": 6, "eval.batch_size": 6}),
    ({"accumulation_steps": 4}, {"train.batch_size": 256, "train.accumulate": 4}),
    ({"random_seed": 1}, {"seed": 1}),
    ({"seq_length": 20}, {"features.max_length": 20}),
    ({"seq_length": 128}, {"features.max_length": 128, "model.max_positions": 128}),
    ({"vocab_size": 50}, {"features.vocabulary.size": 50}),
    ({"input_mask_from_dataset": False}, {"features.read_masks": False}),
    ({"hidden_size": 16}, {"model.dim": 16}),
    ({"num_hidden_layers": 3}, {"model.encoder_layers": 3, "model.decoder_layers": 3}),
    ({"num_attention_heads": 2}, {"model.heads": 2}),
    ({"intermediate_size": 9}, {"model.feed_forward": 9}),
    ({"hidden_act": "GELU"}, {"model.activation": "gelu"}),
    ({"max_position_embeddings": 40}, {"model.max_positions": 40}),
    ({"ngram": 3}, {"model.ngram": 3}),
    ({"disable_ngram_loss": True}, {"model.ngram_loss": False}),
    ({"hidden_dropout_prob": 0.3}, {"model.dropout": 0.3}),
    ({"attention_dropout_prob": 0.3}, {"model.attention_dropout": 0.3}),
    ({"initializer_range": 0.3}, {"model.init_range": 0.3}),
    ({"label_smoothing": 0.3}, {"model.label_smoothing": 0.3}),
    ({"beam_width": 2}, {"model.beam_width": 2}),
    ({"length_penalty_weight": 0.6}, {"model.length_penalty": 0.6}),
    ({"max_decode_length": 9}, {"model.max_decode_length": 9}),
    ({"dtype": "float16"}, {"train.precision": "fp16"}),
    ({"loss_scale_mode": "static"}, {"train.loss_scale.dynamic": False}),
    ({"init_loss_scale": 8}, {"train.loss_scale.initial": 8}),
    ({"loss_scale_factor": 4}, {"train.loss_scale.factor": 4}),
    ({"scale_window": 9}, {"train.loss_scale.window": 9}),
    ({"optimizer": "momentum"}, {"optimizer.name": "momentum", "optimizer.betas": [0.9, 0.999]}),
    (
        {"optimizer": "lamb"},
        {
            "optimizer.name": "lamb",
            "optimizer.betas": [0.9, 0.999],
            "optimizer.eps": 1e-6,
            "optimizer.weight_decay": 0.01,
        }
        | {"schedule.decay_steps": 12_000, "schedule.power": 10, "schedule.cycle": False},
    ),
    ({"lr": 0.25}, {"optimizer.lr": 0.25, "schedule.floor": 0.5}),
    ({"min_lr": 0}, {"schedule.floor": 0}),
    ({"warmup_steps": 0}, {"schedule.warmup_steps": 0}),
    ({"decay_steps": 9}, {"schedule.decay_steps": 9}),
    ({"poly_lr_scheduler_power": 0.5}, {"schedule.power": 0.5}),
    (
        {"lr_scheduler": "ISR", "decay_start_step": 3000},
        {"schedule.decay": "inverse_sqrt", "schedule.decay_start": 3000}
        | {"schedule.decay_steps": None, "schedule.power": 2, "schedule.cycle": False},
    ),
    ({"existed_ckpt": "earlier"}, {"train.init_from": "~/earlier"}),
    ({"ckpt_path": "out"}, {"run.dir": "~/out/fine_tune"}),
    ({"save_ckpt_steps": 9}, {"checkpoint.every": 9}),
    ({"keep_ckpt_max": 9}, {"checkpoint.keep": 9}),
]
RUNTIME = {
    "dataset_sink_mode": False,
    "dataset_sink_step": 9,
    "dataset_schema": "s",
    "save_graphs": True,
    "ckpt_prefix": "p",
}


def written(keys, **sections):
    """Keys are dealt over the sections, since any may stand in any."""
    document = {name: dict(list(keys.items())[at::5]) for at, name in enumerate(SECTIONS)}
    Path("job.json").write_text(json.dumps(document | sections, indent="\t"), "utf-8-sig")
    return "job.json"


def test_every_key_changes_its_setting(rayrec_import):
    base = rayrec_import("mindspore", written(BASE))
    for keys, changes in CHANGES:
        assert rayrec_import("mindspore", written(BASE | keys)).changes_from(base) == of("fine_tune", changes), keys
    changed = rayrec_import("mindspore", written(BASE | RUNTIME))
    assert changed.settings == base.settings and all(map(changed.reports, RUNTIME))
    stages = {"pre_train_dataset": "p.tfrecord", "test_dataset": "t.tfrecord"}
    changed = rayrec_import("mindspore", written(BASE | stages | {"existed_ckpt": "earlier", "beam_width": 2}))
    assert changed.commands == [
        ["train", "imported/pre_train.yaml"],
        ["train", "imported/fine_tune.yaml"],
        ["eval", "~/imported/fine_tune", "~/t.tfrecord", "--config", "imported/test.yaml"],
    ]
    assert changed.settings.items() >= {
        ("pre_train:train.init_from", "~/earlier"),
        ("fine_tune:train.init_from", "~/imported/pre_train"),
        ("test:model.beam_width", 2),
    }
    assert changed.settings["pre_train:data.train"] == ["~/p.tfrecord"]
    assert {key for keys, _ in CHANGES for key in keys} | RUNTIME.keys() | stages.keys() == Keys.model_fields.keys()


def test_keys_and_defaults_are_upstreams(shared_data):
    source = (shared_data.parent / "upstream" / "mindspore-transformer-config.txt").read_text()
    signature = re.search(r"def __init__\(self,(.*?)\):", source, re.DOTALL)[1]
    signature = signature.replace("2 ** 10", "1024").replace("mstype.", "").replace(": str = ", "=")
    given = {
        name: None if text == "None" else text.strip('"') for name, text in re.findall(r"(\w+)=([^,]+)", signature)
    }
    assert Keys.model_fields.keys() - given.keys() == {"dataset_schema"}
    assert Keys(**given).model_dump(exclude=set(RUNTIME)) == Keys().model_dump(exclude=set(RUNTIME))


def test_rates_after_the_warm_up_follow_upstreams_formulas(rayrec_import):
    def poly(t):
        return 0.375 * (1 - (t - 4) / (10 * max(1, math.ceil((t - 4) / 10)))) ** 2 + 0.125

    formulas = {"isr": lambda t: 0.5 if t < 9 else max(0.125, 0.5 * math.sqrt(4 / t)), "poly": poly, "": lambda t: 0.5}
    keys = BASE | {"warmup_steps": 4, "decay_start_step": 9, "decay_steps": 10, "poly_lr_scheduler_power": 2}
    for name, formula in formulas.items():
        imported = rayrec_import("mindspore", written(keys | {"lr_scheduler": name}))
        schedule = load_config("imported/fine_tune.yaml").schedule
        assert [0.5 * schedule.lr_scale(t) for t in range(4, 90)] == pytest.approx(list(map(formula, range(4, 90))))
        assert imported.reports("decay_start_step") == (name != "isr")


def examples(count, seed):
    """The target is the source."""
    random = np.random.default_rng(seed)
    for _ in range(count):
        tokens = [*random.integers(5, 12, random.integers(1, 5)).tolist(), 2]
        sides = {"src": tokens, "prev_opt": [1, *tokens[:-1]], "target": tokens}
        masks = dict.fromkeys(["src_padding", "prev_padding", "tgt_padding"], [1] * len(tokens))
        yield {name: values + [0] * (8 - len(values)) for name, values in (sides | masks).items()}


def test_all_stages_import_and_learn(rayrec_import):
    Path("data").mkdir()
    Path("data/notes.txt").write_text("not data")
    Path("data/a.mindrecord.db").write_text("an index")
    for seed, name in enumerate(["data/a.TFRecord-001-of-001", "b.tfrecord", "test.tfrecord"]):
        Path(name).write_bytes(writers.tfrecord(examples(50 if seed == 2 else 1280, seed)))
    keys = {"pre_train_dataset": "data", "fine_tune_dataset": "b.tfrecord", "test_dataset": "test.tfrecord"}
    keys |= {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    keys |= {"vocab_size": 12, "seq_length": 8, "max_decode_length": 8, "beam_width": 2, "initializer_range": 0.1}
    keys |= {"hidden_dropout_prob": 0, "attention_dropout_prob": 0, "batch_size": 16, "accumulation_steps": 2}
    keys |= {
        "epochs": 2,
        "lr": 0.01,
        "lr_scheduler": "isr",
        "warmup_steps": 20,
        "ckpt_path": "out",
        "save_ckpt_steps": 20,
        "keep_ckpt_max": 3,
    }
    shown = rayrec_import("mindspore", written(keys), "--run", "--local").comments
    assert sorted(int(path.name[5:]) for path in Path("out/fine_tune/checkpoints").iterdir()) == [40, 60, 80]
    losses = [json.loads(Path(f"out/{stage}/result.json").read_text())["loss"] for stage in ("pre_train", "fine_tune")]
    assert losses[1] < losses[0]
    assert float(re.search(r"rouge1 +([\d.]+)", shown)[1]) > 80


@pytest.mark.parametrize(
    ("keys", "sections", "message"),
    [
        (BASE | {"hiden_size": 8}, {}, "Unknown key hiden_size. Did you mean hidden_size?"),
        (BASE | {"epochs": -1}, {}, "epochs: Input should be greater than 0"),
        (BASE | {"optimizer": "sgd"}, {}, "optimizer: Input should be"),
        (BASE | {"min_lr": 1}, {}, "is above lr"),
        (BASE | {"hidden_size": 12}, {}, "multiple of heads"),
        (BASE | {"fine_tune_dataset": "."}, {}, "holds no file with tfrecord or mindrecord"),
        (BASE | {"existed_ckpt": "job.json"}, {}, "not those of other frameworks"),
        (BASE, {"model_config": None}, "has no section model_config"),
        (BASE, {"model_config": {"lr": 1}}, "lr is set twice"),
        ({}, {}, "needs pre_train_dataset"),
    ],
)
def test_mistakes_are_named(rayrec_import, keys, sections, message):
    assert message in rayrec_import("mindspore", written(keys, **sections), code=2)


def test_broken_json_is_named_with_its_line(rayrec_import):
    Path("job.json").write_text('{\n"a": 1,\n}')
    assert re.search("job.json is not valid JSON.*line [23]", rayrec_import("mindspore", "job.json", code=2))
