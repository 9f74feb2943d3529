"""Sequence to sequence through the one loop, and through scoring."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sacrebleu
import torch
from rouge_score.rouge_scorer import RougeScorer

import rayrec
from rayrec.cli import main
from rayrec.config.loading import load_config
from rayrec.data.preparation import run_here
from rayrec.errors import UserError
from rayrec.storage import Location
from rayrec.tasks.seq2seq.metrics import TextScorer
from rayrec.training.launch import Driver, run_in_folder, run_without_folder
from rayrec.training.plan import Plan
from rayrec.training.preparation import prepare
from rayrec.training.verify import TrainBriefly, compare_with_reference
from tests.helpers import train, weight_bytes, write

NUMBERS = {"one": "eins", "two": "zwei", "three": "drei", "four": "vier", "six": "sechs", "ten": "zehn"}
NO_DROPOUT = {"dropout": 0, "attention_dropout": 0}


def pairs(count, seed):
    random = np.random.default_rng(seed)
    sources = [random.permutation(list(NUMBERS))[: random.integers(1, 7)] for _ in range(count)]
    return [" ".join(each) for each in sources], [" ".join(map(NUMBERS.get, each)) for each in sources]


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("numbers")
    for name, sides in (("train", pairs(640, 0)), ("valid", pairs(30, 1))):
        write(folder / f"{name}.en", sides[0])
        write(folder / f"{name}.de", sides[1])
    return {
        "task": "seq2seq",
        "data": {"train": str(folder / "train"), "valid": str(folder / "valid")},
        "features": {"source": "en", "target": "de", "max_length": 12, "vocabulary.size": 60, "masking.min_length": 3},
        "model": {"dim": 32, "heads": 2, "feed_forward": 32, "encoder_layers": 1, "decoder_layers": 1},
        "optimizer.lr": 0.01,
        "train.batch_size": 32,
        "eval": {"each_epoch": False, "keep": "last"},
        "checkpoint.every_epochs": None,
        "run.tensorboard": False,
    }


@pytest.fixture(scope="module")
def trained(numbers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    schedule = {"warmup_steps": 20, "decay_epochs": 12, "power": 1}
    return folder, train(numbers, run__dir=folder, train__epochs=12, schedule=schedule, model=NO_DROPOUT)


def command(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    assert not stop.value.code


def test_it_learns_to_translate(trained):
    folder, result = trained
    assert result["metrics"]["bleu"] > 90 and result["metrics"]["perplexity"] < 1.3
    assert rayrec.load(folder).predict({"en": ["two ten", None, "six"]})["text"].to_pylist() == [
        "zwei zehn",
        "",
        "sechs",
    ]


def test_two_models_compare_by_the_metrics_that_mean_the_same(numbers, trained, tmp_path):
    folder, result = trained
    weak = train(numbers, run__dir=tmp_path / "weak", train__max_steps=2, data__valid=None)["run_dir"]
    compared = rayrec.compare(weak, folder, numbers["data"]["valid"])
    assert (compared["verdict"], compared["metric"], compared["groups"]) == ("better", "bleu", 30)
    assert {name: entry["b"] for name, entry in compared["metrics"].items()} == pytest.approx(result["metrics"], 1e-4)

    other_tokens = {"features.vocabulary.size": 40, "train.max_steps": 1, "data.valid": None}
    other = train(numbers, run__dir=tmp_path / "other", **other_tokens)["run_dir"]
    assert "perplexity" not in rayrec.compare(other, folder, numbers["data"]["valid"])["metrics"]


def test_every_line_is_scored_and_the_metrics_are_the_libraries(trained, tmp_path, capsys):
    sources, references = pairs(20, 2)
    sources += ["", "one two " * 200, "seven", " "]
    references = [*references[:10], *(f"Die {each}." for each in references[10:]), "", "eins zwei " * 200, "", "quark"]
    write(tmp_path / "test.en", sources)
    write(tmp_path / "test.de", references)
    command("predict", trained[0], tmp_path / "test.en", "-o", tmp_path / "out.parquet", "--keep", "de")
    table = pq.read_table(tmp_path / "out.parquet")
    written = table["text"].to_pylist()
    assert table["de"].to_pylist() == references and [not text for text in written[-4:]] == [True, False, False, True]
    capsys.readouterr()
    command("eval", trained[0], tmp_path / "test", "--json")
    found = json.loads(capsys.readouterr().out)
    expected = {"bleu": sacrebleu.corpus_bleu(written, [references]).score}
    for name in ("rouge1", "rouge2", "rougeL"):
        scores = map(RougeScorer([name]).score, references, written)
        expected[name] = 100 * np.mean([score[name].fmeasure for score in scores])
    assert {name: found["metrics"][name] for name in expected} == pytest.approx(expected)
    assert found["rows"]["read"] == 24
    with pytest.raises(UserError, match="at most 4,096 can be scored"):
        rayrec.load(trained[0]).predict({"en": ["one " * 5000]})


def planned(numbers, tmp_path, overrides):
    return prepare(Plan.of(load_config(numbers, overrides)), run_here, Location.of(tmp_path))


@pytest.mark.parametrize(
    "overrides",
    [
        {"model.decoder_layers": 2, "features.masking.source_tokens": 0.2},
        {"model.ngram": 0, "train.accumulate": 2, "train.kernels": "torch"},
        {"features": {"pretrain": True, "masking.style": "mass"}},
    ],
    ids=["streams", "plain", "pretraining"],
)
def test_two_ranks_with_unequal_token_counts_equal_one_with_torch_optim(ranks, numbers, tmp_path, overrides):
    plan = planned(numbers, tmp_path, overrides | {"train.batch_size": 5, "optimizer": {"name": "sgd", "lr": 0.1}})
    checks = list(compare_with_reference(plan, 3, run_without_folder(TrainBriefly(3), plan, ranks.executor(2))))
    assert [check for check in checks if not check.passed] == []
    assert max(check.error for check in checks if check.kind == "update") < 1e-3


def weights(folder):
    return torch.cat([each.flatten() for each in rayrec.load(folder).network.model.parameters()])


@pytest.mark.parametrize("pretrain", [False, True])
def test_two_accumulated_halves_equal_one_whole(numbers, tmp_path, pretrain):
    same = {"model": NO_DROPOUT, "features__pretrain": pretrain, "optimizer": {"name": "momentum", "lr": 0.3}}
    for parts in (1, 2):
        train(numbers, run__dir=tmp_path / str(parts), train={"accumulate": parts, "max_steps": 4}, **same)
    torch.testing.assert_close(weights(tmp_path / "1"), weights(tmp_path / "2"))


def test_ranks_without_rows_and_a_resumed_run(ranks, numbers, tmp_path):
    for folder, steps in (("a", 7), ("a", 25), ("b", 25)):
        train(numbers, run__dir=tmp_path / folder, train__max_steps=steps)
    assert weight_bytes(tmp_path / "a" / "model") == weight_bytes(tmp_path / "b" / "model")
    few = {
        "train": {"batch_size": 1, "max_steps": 3},
        "eval.batch_size": 29,
        "model": NO_DROPOUT,
        "optimizer.name": "sgd",
    }
    alone = train(numbers, run__dir=tmp_path / "one", **few)
    plan = planned(numbers, tmp_path, few | {"run.dir": str(tmp_path / "two")})
    together = run_in_folder(plan, ranks.executor(2), Driver(lambda event: None), 0)
    assert together["metrics"] == pytest.approx(alone["metrics"], rel=1e-4)


def test_fine_tuning_starts_from_the_pretrained_weights_and_vocabulary(numbers, tmp_path):
    result = train(numbers, run__dir=tmp_path / "first", features__pretrain=True, train__max_steps=40)
    assert list(result["metrics"]) == ["perplexity"] and result["metrics"]["perplexity"] < 15
    assert result["rows"]["too_short"] > 0
    with pytest.raises(UserError, match="only pre-trained"):
        rayrec.load(tmp_path / "first").predict({"en": ["one"]})
    few = write(tmp_path / "few.tsv", ["one\teins"])
    start = {"init_from": str(tmp_path / "first"), "max_steps": 1}
    train(numbers, run__dir=tmp_path / "then", data__train=few, train=start, optimizer__lr=1e-9, model__dropout=0.3)
    assert rayrec.load(tmp_path / "then").task.vocabulary == rayrec.load(tmp_path / "first").task.vocabulary
    torch.testing.assert_close(weights(tmp_path / "then"), weights(tmp_path / "first"))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_plain_model_copies_token_ids_in_half_precision(numbers, tmp_path, precision):
    ids = [[5 + at % 7, 2, 0] for at in range(64)]
    masks = dict.fromkeys(("src_padding", "prev_padding", "tgt_padding"), [[1, 1, 0]] * 64)
    columns = {"src": ids, "prev_opt": [[1, row[0], 0] for row in ids], "target": ids}
    pq.write_table(pa.table(columns | masks), file := str(tmp_path / "ids.parquet"))
    result = train(
        numbers,
        run__dir=tmp_path / "run",
        data={"train": file, "valid": file, "overlap": "allow"},
        features__vocabulary={"kind": "ids", "size": 12},
        model={"ngram": 0} | NO_DROPOUT,
        train={"max_steps": 40, "precision": precision},
    )
    assert result["metrics"]["rouge1"] == 100
    written = rayrec.load(tmp_path / "run").predict({"src": [[9, 2, 6]], "src_padding": [[1, 1, 0]]})
    assert written["text"].to_pylist() == ["9"]


def test_bleu_tells_short_texts_apart():
    scorer = TextScorer("none")
    assert scorer.metrics(scorer.observe(["a b", "c"], ["a b", "c"]))["bleu"] == pytest.approx(100)


def test_a_vocabulary_that_lacks_the_targets_is_refused(numbers, tmp_path):
    words = numbers | {"features.vocabulary.kind": "words", "data.valid": None, "train.max_steps": 1}
    english = {"features.pretrain": True, "data.train": numbers["data"]["train"] + ".en"}
    first = train(words | english, run__dir=tmp_path / "english")["run_dir"]
    with pytest.raises(UserError, match="Pre-train on the text of both sides"):
        train(words, train__init_from=first, run__dir=tmp_path / "tuned")
