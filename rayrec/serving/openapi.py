"""The OpenAPI document of a server, made from its model's own columns."""

from collections.abc import Iterable
from typing import Any

import msgspec
import pyarrow as pa

from rayrec.data.columns.lists import is_list_type
from rayrec.serving.examples import infer_example, predict_example, recommend_example, takes_history
from rayrec.serving.inference_protocol import InferRequest
from rayrec.serving.limits import Limits
from rayrec.serving.replies import VERSION_HEADER
from rayrec.serving.requests import InputColumn
from rayrec.serving.service import Service
from rayrec.serving.settings import ServeSettings
from rayrec.serving.tensors import DTYPES

Json = dict[str, Any]
_SCHEMAS = "#/components/schemas/{name}"
_ID = {"type": ["string", "integer"]}
_ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {"type": "string"},
        "row": {"type": "integer", "description": "The row at fault, from 0."},
        "column": {"type": "string", "description": "The column at fault."},
    },
}
_REFUSALS = {
    "400": "The request or one of its rows is not valid.",
    "413": "The request is over a limit.",
    "503": "The server is overloaded. Retry-After says when to try again.",
}


def openapi_document(service: Service, settings: ServeSettings) -> Json:
    limits = settings.limits
    (infer_request,), schemas = msgspec.json.schema_components([InferRequest], ref_template=_SCHEMAS)
    infer_request["examples"] = [infer_example(service)]
    schemas["InputTensor"]["properties"]["datatype"]["enum"] = list(DTYPES)
    schemas["RequestedOutput"]["properties"]["name"]["enum"] = [column.name for column in service.outputs]
    schemas |= {"Error": _ERROR, "Row": _row(service.inputs, limits)}
    answer = _object({column.name: _array(_output(column.type)) for column in service.outputs}, required=True)
    paths = {"/predict": _post("predict", "Score rows of raw values.", _predict_request(service, limits), answer)}
    if service.recommends:
        best = _object({"items": _array(_ID), "scores": _array(_output(pa.float32()))}, required=True)
        paths["/recommend"] = _post("recommend", "A user's best items.", _recommend_request(service, limits), best)
    paths |= _protocol_paths(infer_request, settings.name or "model", service.version)
    paths["/metrics"] = _get("metrics", "Metrics for Prometheus.", "text/plain")
    paths["/"] = _get("welcome", "What is served, with a call to try.", "text/plain")
    paths["/openapi.json"] = _get("openapi", "This document.")
    info = {"title": f"rayrec: a {service.model.config.task} model", "version": service.version}
    document: Json = {"openapi": "3.1.0", "info": info, "paths": paths, "components": {"schemas": schemas}}
    if settings.token is not None:
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}]
    return document


def _predict_request(service: Service, limits: Limits) -> Json:
    row = {"$ref": _SCHEMAS.format(name="Row")}
    columns = {name: _array(cell, limits.rows) for name, cell in _row(service.inputs, limits)["properties"].items()}
    properties = {
        "rows": _array(row, limits.rows),
        "columns": _object(columns) | {"description": "In place of rows, an equally long list for each column."},
        "user": row | {"description": "The columns that all rows share, which are then encoded only once."},
    }
    if service.recommends:
        properties |= _search_options(limits)
    return _request(properties, predict_example(service)) | {
        "oneOf": [{"required": ["rows"]}, {"required": ["columns"]}]
    }


def _recommend_request(service: Service, limits: Limits) -> Json:
    ids = _array(_ID, limits.list_length)
    properties = {"user": _row(service.user_inputs, limits)}
    if takes_history(service):
        properties["items"] = ids | {"description": "The history, oldest first."}
    properties["exclude"] = ids | {"description": "Items that must not be offered."}
    return _request(properties | _search_options(limits), recommend_example(service))


def _request(properties: Json, example: Json) -> Json:
    return _object(properties) | {"additionalProperties": False, "examples": [example]}


def _search_options(limits: Limits) -> Json:
    return {
        "k": {"type": "integer", "minimum": 1, "maximum": limits.top_k, "description": "The number of items to give."},
        "exclude_seen": {"type": "boolean", "description": "Leave out the items that the session or user has seen."},
    }


def _row(columns: Iterable[InputColumn], limits: Limits) -> Json:
    number, any_id = {"type": ["number", "null"]}, {"type": ["string", "integer", "null"]}
    as_list_or_text = {"type": ["array", "string", "null"], "maxItems": limits.list_length}
    by_kind: dict[str, Json] = {
        "number": number,
        "label": number,
        "text": {"type": ["string", "null"]},
        "numbers": as_list_or_text | {"items": number},
        "ids": as_list_or_text | {"items": _ID},
        "list": as_list_or_text | {"items": _ID},
    }
    schema = _object({column.name: by_kind.get(column.kind, any_id) for column in columns})
    return schema | {"description": "Raw values, as in the training data. A column that is left out is missing."}


def _output(arrow_type: pa.DataType) -> Json:
    if is_list_type(arrow_type):
        return _array(_output(arrow_type.value_type))
    if pa.types.is_floating(arrow_type):
        return {"type": ["number", "null"]}  # JSON has no NaN
    if pa.types.is_integer(arrow_type):
        return {"type": "integer"}
    return {"type": "string"} if pa.types.is_string(arrow_type) or pa.types.is_large_string(arrow_type) else {}


def _protocol_paths(infer_request: Json, name: str, version: str) -> Json:
    paths = {"/v2": _get("server_metadata", "The server's name and extensions.")}
    for check in ("live", "ready"):
        paths[f"/v2/health/{check}"] = _get(check, f"Whether the server is {check}.")
        paths[f"/v2/health/{check}"]["get"]["security"] = []
    for path, suffix, examples in (
        ("/v2/models/{name}", "", {"name": name}),
        ("/v2/models/{name}/versions/{version}", "_of_version", {"name": name, "version": version}),
    ):
        parameters = [
            {"name": key, "in": "path", "required": True, "schema": {"type": "string"}, "example": example}
            for key, example in examples.items()
        ]
        operations = {
            path: _get(f"model_metadata{suffix}", "The model's input and output tensors."),
            f"{path}/ready": _get(f"model_ready{suffix}", "Whether the model is ready."),
            f"{path}/infer": _post(f"infer{suffix}", "Score tensors.", infer_request, {"type": "object"}),
        }
        paths |= {each: operation | {"parameters": parameters} for each, operation in operations.items()}
    return paths


def _get(operation_id: str, summary: str, media_type: str = "application/json") -> Json:
    responses: Json = {"200": {"description": summary, "content": {media_type: {}}}}
    responses["default"] = _refusal("A refusal.")
    return {"get": {"operationId": operation_id, "summary": summary, "responses": responses}}


def _post(operation_id: str, summary: str, request: Json, answer: Json) -> Json:
    headers = {VERSION_HEADER: {"description": "The model that gave the answer.", "schema": {"type": "string"}}}
    responses = {"200": {"description": "The answer.", "headers": headers, "content": _as_json(answer)}}
    for status, meaning in (_REFUSALS | {"default": "Another refusal."}).items():
        responses[status] = _refusal(meaning)
    body = {"required": True, "content": _as_json(request)}
    return {"post": {"operationId": operation_id, "summary": summary, "requestBody": body, "responses": responses}}


def _refusal(meaning: str) -> Json:
    return {"description": meaning, "content": _as_json({"$ref": _SCHEMAS.format(name="Error")})}


def _as_json(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}


def _object(properties: Json, required: bool = False) -> Json:
    schema = {"type": "object", "properties": properties}
    return schema | {"required": list(properties)} if required else schema


def _array(items: Json, max_items: int | None = None) -> Json:
    schema = {"type": "array", "items": items}
    return schema if max_items is None else schema | {"maxItems": max_items}
