"""Converting a task's graph to ONNX, checking it in onnxruntime, and only then putting its files in place."""

import logging
import os
import warnings
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import torch

from rayrec.checkpoints.snapshot import Snapshot
from rayrec.config.loading import load_config
from rayrec.errors import UserError, import_extra
from rayrec.inference.model import Model, checked_options
from rayrec.inference.output import Output
from rayrec.inference.protected import files_named_in
from rayrec.ops.backend import fused_kernels
from rayrec.storage import Location
from rayrec.tasks.base import PredictOptions
from rayrec.tasks.export import Arrays, Graph

OPSET = 18
SPEC_FORMAT = 2
CHECKED_BATCHES = (1, 2, 7, 200)
ONE_FILE_BYTES = 2**30  # a protobuf cannot pass 2 GiB, so larger weights get a file of their own


class TensorSpec(TypedDict):
    """An input or an output of a graph, as onnxruntime sees it."""

    type: str
    shape: list[str | int]


def export_model(snapshot: Snapshot, out: str, top_k: int | None = None) -> list[Location]:
    """Write the model as ONNX with the spec of its features, and return the files, the graph's first."""
    output = Output(out, [], [".onnx"], files_named_in(snapshot.config.data))
    target = output.location
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    runtime = import_extra("onnxruntime", "onnx")
    runtime.disable_telemetry_events()
    model = Model(snapshot.with_config(load_config(snapshot.config, {"train.precision": "fp32"})))
    options = checked_options(model.task, top_k, False)
    graph = model.export_graph(options).eval()
    spec_name = f"{target.name[: -len('.onnx')]}.features.json"
    weights_name = f"{target.name}.data" if snapshot.weight_bytes() > ONE_FILE_BYTES else None
    companions = [weights_name, spec_name] if weights_name else [spec_name]
    with output.scratch_folder() as scratch:
        drafts = Location.of(scratch)
        _save(graph, Path(scratch) / target.name, weights_name)
        session = runtime.InferenceSession((drafts / target.name).path, providers=["CPUExecutionProvider"])
        _check(session, graph, model, options)
        spec = {
            "format": SPEC_FORMAT,
            "task": snapshot.config.task,
            "inputs": _tensor_specs(session.get_inputs()),
            "outputs": _tensor_specs(session.get_outputs()),
            **graph.spec(),
        }
        (drafts / spec_name).write_json(spec)
        target.delete()  # an older graph must never lie beside the new weights or spec
        for name in [*companions, target.name]:
            (drafts / name).move(target.parent / name)
    return [target.parent / name for name in [target.name, *companions]]


def _save(graph: Graph, file: Path, weights_name: str | None) -> None:
    """Convert the graph, put its tables into it and write it. With `weights_name`, the weights get that file."""
    ir = import_extra("onnxscript", "onnx").ir
    tables = graph.tables(file.parent)
    converted = _converted(graph, tables)
    for value in [value for value in converted.graph.inputs if value.name in tables]:
        converted.graph.inputs.remove(value)
        value.const_value = ir.Tensor(tables[value.name], name=value.name)
        value.shape = value.const_value.shape
        converted.graph.register_initializer(value)
    ir.save(converted, file, external_data=weights_name)


def _converted(graph: Graph, tables: Arrays) -> Any:
    """The graph as an ONNX model. The tables are still its inputs, and a few rows stand in for them in tracing."""
    inputs = graph.inputs(graph.example_rows(50, np.random.default_rng(1)))
    examples = inputs | {name: np.zeros((3, table.shape[1]), table.dtype) for name, table in tables.items()}
    axes = graph.axes | {name: [f"table_rows{number}"] for number, name in enumerate(tables)}
    free = {name: {axis: size for axis, size in enumerate(axes[name]) if isinstance(size, str)} for name in examples}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with fused_kernels(False), warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                graph,
                (),
                kwargs={"given": {name: torch.from_numpy(array) for name, array in examples.items()}},
                dynamic_shapes={"given": free},
                input_names=list(examples),
                output_names=graph.outputs,
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"torch cannot turn this model into ONNX: {reason}") from None
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return program.model


def _check(session: Any, graph: Graph, model: Model, options: PredictOptions) -> None:
    """Refuse the export unless the onnxruntime `session` predicts what `model` does."""
    random = np.random.default_rng(0)
    for count in CHECKED_BATCHES:
        rows = graph.example_rows(count, random)
        failure = f"Nothing was written: on a batch of {count}, the ONNX model"
        try:
            outputs = session.run(graph.outputs, graph.inputs(rows))
        except Exception as error:  # onnxruntime's errors have no common class
            raise UserError(f"{failure} fails. {' '.join(str(error).split())}") from None
        if not graph.agrees(dict(zip(graph.outputs, outputs, strict=True)), model.predict_rows(rows, options)):
            raise UserError(f"{failure} scores otherwise than the original.")


def _tensor_specs(values: list[Any]) -> dict[str, TensorSpec]:
    return {value.name: TensorSpec(type=value.type, shape=value.shape) for value in values}
