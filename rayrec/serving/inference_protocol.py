"""The Open Inference Protocol's messages, turned into a `Service`'s requests and made from its answers.

https://github.com/kserve/open-inference-protocol, with Triton's extension for binary tensors. A tensor is a column, and
its first axis is the row.
"""

from collections.abc import Container
from typing import Annotated, Any

import msgspec
import numpy as np
import pyarrow as pa

from rayrec.data.columns.lists import is_list_type
from rayrec.serving import tensors
from rayrec.serving.access import Headers
from rayrec.serving.bodies import decode_json, parse_length
from rayrec.serving.limits import Limits
from rayrec.serving.replies import Reply, to_json
from rayrec.serving.requests import Answer, OverLimit, RequestError
from rayrec.serving.service import Service
from rayrec.version import __version__

LIST_KINDS = ("numbers", "ids", "list")
"""The kinds of input column that hold several values in a row."""
_JSON_LENGTH = b"inference-header-content-length"
_Size = Annotated[int, msgspec.Meta(ge=0)]


class InputParameters(msgspec.Struct, frozen=True):
    binary_data_size: _Size | None = None


class InputTensor(msgspec.Struct):
    name: str
    shape: Annotated[list[_Size], msgspec.Meta(min_length=1, max_length=2)]
    datatype: str
    data: list[Any] | None = None
    parameters: InputParameters | None = None


class OutputParameters(msgspec.Struct, frozen=True):
    binary_data: bool | None = None
    classification: int = 0


class RequestedOutput(msgspec.Struct):
    name: str
    parameters: OutputParameters | None = None


class InferParameters(msgspec.Struct, frozen=True):
    binary_data_output: bool = False
    k: int | None = None
    exclude_seen: bool | None = None
    padding: int | None = None


class InferRequest(msgspec.Struct):
    inputs: Annotated[list[InputTensor], msgspec.Meta(min_length=1, max_length=10_000)]
    outputs: list[RequestedOutput] | None = None
    id: str | None = None
    parameters: InferParameters | None = None


def server_metadata() -> dict[str, Any]:
    return {"name": "rayrec", "version": __version__, "extensions": ["binary_tensor_data"]}


def model_metadata(service: Service, name: str) -> dict[str, Any]:
    """The model's tensors. An input may also come in any other type that holds its values."""
    inputs = [
        _tensor_metadata(column.name, "FP64" if "number" in column.kind else tensors.BYTES, column.kind in LIST_KINDS)
        for column in service.inputs
    ]
    outputs = [_tensor_metadata(each.name, _datatype(each.type), is_list_type(each.type)) for each in service.outputs]
    return {"name": name, "versions": [service.version], "platform": "rayrec", "inputs": inputs, "outputs": outputs}


def _tensor_metadata(name: str, datatype: str, holds_lists: bool) -> dict[str, Any]:
    return {"name": name, "datatype": datatype, "shape": [-1, -1] if holds_lists else [-1]}


def _datatype(column_type: pa.DataType) -> str:
    return tensors.datatype_of(column_type.value_type if is_list_type(column_type) else column_type)


class Inference:
    """One call of `infer`: its `request` for the service, and the `reply` to that request's answer."""

    def __init__(self, body: bytes, headers: Headers, service: Service, limits: Limits) -> None:
        json_length = parse_length(headers[_JSON_LENGTH]) if _JSON_LENGTH in headers else len(body)
        if json_length is None or json_length > len(body):
            raise RequestError("Inference-Header-Content-Length should be the number of bytes of JSON in the body.")
        try:
            self._message = msgspec.convert(decode_json(body[:json_length], limits.depth), InferRequest)
        except msgspec.ValidationError as error:
            raise RequestError(f"The body is not an inference request: {error}.") from None
        self._service = service
        self._limits = limits
        self._parameters = parameters = self._message.parameters or InferParameters()
        self._is_binary_by_output = self._wanted_outputs()
        self.request: dict[str, Any] = {"columns": self._columns(memoryview(body)[json_length:])}
        if parameters.k is not None:
            self.request["k"] = parameters.k
        if parameters.exclude_seen is not None:
            self.request["exclude_seen"] = parameters.exclude_seen

    def reply(self, answer: Answer, model_name: str) -> Reply:
        types = dict(self._service.outputs)
        outputs, binaries = [], []
        for name, is_binary in self._is_binary_by_output.items():
            datatype = _datatype(types[name])
            if is_list_type(types[name]):
                tensor = tensors.padded(list(answer[name]), datatype)
            else:
                tensor = tensors.tensor_of(answer[name], datatype)
            output: dict[str, Any] = {"name": name, "datatype": datatype, "shape": tensor.shape}
            if is_binary:
                binaries.append(tensors.to_binary(tensor))
                output["parameters"] = {"binary_data_size": len(binaries[-1])}
            else:
                output["data"] = tensor.ravel()
            outputs.append(output)
        response = {"model_name": model_name, "model_version": self._service.version, "outputs": outputs}
        if self._message.id is not None:
            response["id"] = self._message.id
        text = to_json(response)
        if not binaries:
            return Reply(text)
        return Reply(b"".join([text, *binaries]), 200, b"application/octet-stream", [(_JSON_LENGTH, b"%d" % len(text))])

    def _wanted_outputs(self) -> dict[str, bool]:
        """The outputs to send, and whether each is to be binary."""
        default = self._parameters.binary_data_output
        known = dict.fromkeys([column.name for column in self._service.outputs], default)
        wanted = {}
        for output in self._message.outputs or []:
            parameters = output.parameters or OutputParameters()
            if output.name not in known:
                raise RequestError(f"The model has no output {output.name}. It has {', '.join(known)}.")
            if parameters.classification:
                raise RequestError("The extension for classification is not supported. Leave class_count out.")
            wanted[output.name] = default if parameters.binary_data is None else parameters.binary_data
        return wanted or known

    def _columns(self, binary: memoryview) -> dict[str, np.ndarray | list[Any]]:
        kinds = dict(self._service.inputs)
        columns: dict[str, np.ndarray | list[Any]] = {}
        for each in self._message.inputs:
            self._check(each, kinds, is_repeated=each.name in columns)
            size = each.parameters.binary_data_size if each.parameters else None
            if size is not None and each.data is None and size <= len(binary):
                tensor, binary = tensors.from_binary(each.name, binary[:size], each.datatype, each.shape), binary[size:]
            elif size is None and each.data is not None:
                tensor = tensors.from_json(each.name, each.data, each.datatype, each.shape)
            else:
                raise tensors.input_error(each.name, "give either its data, or a binary_data_size that the body holds")
            columns[each.name] = self._column(tensor, kinds.get(each.name) in LIST_KINDS)
        if len(binary):
            raise RequestError(f"The body ends with {len(binary):,} bytes that belong to no input.")
        return columns

    def _check(self, tensor: InputTensor, kinds: Container[str], is_repeated: bool) -> None:
        """Refuse an input before anything of its shape's size is made."""
        name, shape, first = tensor.name, tensor.shape, self._message.inputs[0]
        if is_repeated:
            raise tensors.input_error(name, "it is given twice")
        if tensor.datatype not in tensors.DTYPES:
            raise tensors.input_error(name, f"its datatype should be one of {', '.join(tensors.DTYPES)}")
        if shape[0] and not all(shape) and name not in kinds:
            raise tensors.input_error(name, "it is empty, and the model does not read it")
        if shape[0] > self._limits.rows:
            raise OverLimit(f"Input {name} is over the limit of {self._limits.rows:,} rows (--max-rows).", column=name)
        if shape[0] != first.shape[0]:
            raise tensors.input_error(name, f"it has {shape[0]:,} rows, but {first.name} has {first.shape[0]:,}")
        if len(shape) == 2 and shape[1] > self._limits.list_length:
            limit = f"{self._limits.list_length:,} values in a list"
            raise OverLimit(f"Input {name} is over the limit of {limit}.", column=name)

    def _column(self, tensor: np.ndarray, holds_lists: bool) -> np.ndarray | list[Any]:
        """A tensor as a column. The rows of a matrix are lists, without the padding at their ends."""
        if tensor.dtype == np.float16:
            tensor = tensor.astype(np.float32)
        if tensor.ndim == 1 or (tensor.shape[1] == 1 and not holds_lists):
            return tensor.ravel().tolist() if tensor.dtype == object else tensor.ravel()
        padding = ("", None) if tensor.dtype == object else (self._parameters.padding,)
        lists = tensor.tolist()
        for values in lists:
            while values and values[-1] in padding:
                values.pop()
        return lists
