import numpy as np
import pyarrow as pa
import pytest
from pydantic import ValidationError

from rayrec.tasks.features.config import ClickFeatures
from rayrec.tasks.features.labels import Label, encode_label


def encoded(text, cells, objective="binary"):
    problems = []
    values = encode_label(pa.chunked_array([pa.array(cells)]), Label.of(text, objective), problems)
    return values.tolist(), [problem.row for problem in problems]


@pytest.mark.parametrize("words", ["yes no", "Y n", "t F", "TRUE False", "Yes NO", "1 0", "1 -1"])
def test_words_for_true_and_false_are_labels(words):
    true, false = words.split()
    assert encoded("click", [true, false, f" {true} ", "maybe", None]) == ([1, 0, 1, 0, 0], [3, 4])


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("rating >= 4", ("rating", ">=", 4, None)),
        ("price<1e-3", ("price", "<", 0.001, None)),
        ("code!=-1", ("code", "!=", -1, None)),
        ("event==cart", ("event", "==", 0, "cart")),
        ("marital status != Never married", ("marital status", "!=", 0, "Never married")),
        ("income==50000+.", ("income", "==", 0, "50000+.")),
        ("income==' - 50000.'", ("income", "==", 0, "- 50000.")),
        ("income==>50K", ("income", "==", 0, ">50K")),
        ("income==<=50", ("income", "==", 0, "<=50")),
        ('code=="007"', ("code", "==", 0, "007")),
        ("income>50K", ("income>50K", None, 0, None)),
        ("a>b>=3", ("a>b", ">=", 3, None)),
        ("`a==b`", ("a==b", None, 0, None)),
        ("`a==b` == c", ("a==b", "==", 0, "c")),
    ],
)
def test_a_label_is_parsed(text, parts):
    assert Label.of(text)[1:5] == parts


def test_a_test_on_text_ignores_spaces_and_the_stored_type():
    assert encoded("event==cart", ["cart", " cart", "Cart", "view", "NA"]) == ([1, 1, 0, 0, 0], [])
    assert encoded("event!=view", pa.array([b"cart", b"view", b"\xff"]).dictionary_encode()) == ([1, 0, 1], [])
    assert encoded("code=='7'", [7, 70]) == encoded("code=='7'", [7.0, 7.5]) == ([1, 0], [])
    assert encoded("paid==true", [True, False]) == encoded("paid==true", ["True", "False"]) == ([1, 0], [])


def test_an_empty_cell_is_a_bad_row_unless_the_test_is_for_it():
    assert encoded("event!=view", ["cart", "", None])[1] == [1, 2]
    assert encoded("coupon!=''", ["SALE", "", None]) == ([1, 0, 0], [])


def test_a_regression_label_keeps_its_digits():
    values, bad = encoded("time", ["1700000000.25", "-1e-9", "", "long", "inf"], "regression")
    assert (values[:2], sorted(bad)) == ([1700000000.25, -1e-9], [2, 3, 4])
    assert np.array_equal(encoded("time", [3, 2**40 + 1], "regression")[0], [3, 2**40 + 1])


def test_there_is_one_objective_or_one_for_each_label():
    def objectives(**settings):
        return [label.objective for label in ClickFeatures(**settings).labels]

    assert objectives(label=["a", "b"]) == ["binary", "binary"]
    assert objectives(label=["a", "b"], objective="regression") == ["regression", "regression"]
    assert objectives(label=["a>1", "a"], objective=["binary", "regression"]) == ["binary", "regression"]
    with pytest.raises(ValidationError, match="2 values for 1 labels"):
        objectives(objective=["binary", "regression"])
    with pytest.raises(ValidationError, match="a>1 is true or false"):
        objectives(label="a>1", objective="regression")
