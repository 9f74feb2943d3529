"""Requests that a model can answer, to show in its schema and when its server starts."""

from collections.abc import Sequence
from typing import Any

from rayrec.serving.requests import InputColumn
from rayrec.serving.service import Service

_NUM_COLUMNS = 4
_VALUES = {"number": 1, "id": "7", "ids": ["7", "8"], "list": ["7", "8"], "text": "Some text."}


def predict_example(service: Service) -> dict[str, Any]:
    return {"rows": [_example_row(service.inputs)]}


def recommend_example(service: Service) -> dict[str, Any]:
    request: dict[str, Any] = {}
    if user := _example_row(service.user_inputs):
        request["user"] = user
    if takes_history(service):
        request["items"] = _VALUES["ids"]
    return request | {"k": 3}


def infer_example(service: Service) -> dict[str, Any]:
    inputs = []
    for name, value in _example_row(service.inputs).items():
        shape, data = ([1, len(value)], value) if isinstance(value, list) else ([1], [value])
        datatype = "BYTES" if isinstance(data[0], str) else "FP64"
        inputs.append({"name": name, "shape": shape, "datatype": datatype, "data": data})
    return {"inputs": inputs}


def takes_history(service: Service) -> bool:
    """Whether a request for recommendations may have `items`, which stands for the one input that `user` lacks."""
    return not dict(service.user_inputs).keys() >= dict(service.inputs).keys()


def _example_row(columns: Sequence[InputColumn]) -> dict[str, Any]:
    """The first few columns, but for lists of numbers, whose length must fit the model."""
    return dict([(name, _VALUES[kind]) for name, kind in columns if kind in _VALUES][:_NUM_COLUMNS])
