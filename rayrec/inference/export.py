"""Converting a graph, checking it in onnxruntime, and only then putting its files in place."""

import logging
import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rayrec.checkpoints.snapshot import Snapshot
from rayrec.config.loading import merge
from rayrec.errors import UserError, import_extra
from rayrec.inference.model import Model, checked_options
from rayrec.inference.output import Output
from rayrec.inference.protected import files_named_in
from rayrec.ops.backend import fused_kernels
from rayrec.storage import Location
from rayrec.tasks.click.export import ClickGraph
from rayrec.tasks.export import Arrays, Graph
from rayrec.tasks.session.export import SessionGraph

OPSET = 18
SPEC_FORMAT = 2
CHECKED_BATCHES = (1, 2, 7, 200)
ONE_FILE_BYTES = 2**30  # a protobuf cannot pass 2 GiB, so larger weights get a file of their own


def graph_of(model: Model, top_k: int | None = None) -> Graph:
    if model.config.task not in ("click", "session"):
        raise UserError(f"export is for click and session models, not {model.config.task}.")
    checked_options(model.task, top_k, False)
    return ClickGraph(model) if model.config.task == "click" else SessionGraph(model, top_k)


def export_model(snapshot: Snapshot, out: str, top_k: int | None = None) -> list[Location]:
    """Returns the files, the graph's first."""
    output = Output(out, [], [".onnx"], files_named_in(snapshot.config.data))
    target = output.location
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    runtime, ir = import_extra("onnxruntime", "onnx"), import_extra("onnxscript", "onnx").ir
    runtime.disable_telemetry_events()
    in_fp32 = replace(snapshot, manifest=merge(snapshot.manifest, {"config.train.precision": "fp32"}))
    graph = graph_of(Model(in_fp32), top_k).eval()
    with output.scratch_folder() as scratch:
        draft, spec = Location.of(scratch) / target.name, f"{target.name[:-5]}.features.json"
        tables = graph.tables(Path(scratch))
        converted = _converted(graph, tables)
        for value in [value for value in converted.graph.inputs if value.name in tables]:
            converted.graph.inputs.remove(value)
            value.const_value = ir.Tensor(tables[value.name], name=value.name)
            value.shape = value.const_value.shape
            converted.graph.register_initializer(value)
        beside = [f"{target.name}.data"] * (snapshot.weight_bytes() > ONE_FILE_BYTES)
        ir.save(converted, draft.path, external_data=next(iter(beside), None))
        described = _checked(graph, runtime.InferenceSession(draft.path, providers=["CPUExecutionProvider"]))
        (draft.parent / spec).write_json(
            {"format": SPEC_FORMAT, "task": snapshot.config.task} | described | graph.spec()
        )
        target.delete()  # an older graph must never lie beside the new weights or spec
        for name in [*beside, spec, target.name]:
            (draft.parent / name).move(target.parent / name)
    return [target.parent / name for name in [target.name, *beside, spec]]


def _converted(graph: Graph, tables: Arrays) -> Any:
    """The tables are inputs here, with a few rows standing in for them."""
    inputs = graph.inputs(graph.made_up_rows(50, np.random.default_rng(1)))
    examples = inputs | {name: np.zeros((3, table.shape[1]), table.dtype) for name, table in tables.items()}
    axes = graph.axes | {name: ["table_rows"] for name in tables}
    free = {name: {at: size for at, size in enumerate(axes[name]) if isinstance(size, str)} for name in examples}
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


def _checked(graph: Graph, session: Any) -> dict[str, Any]:
    """Returns the graph's inputs and outputs, as onnxruntime sees them."""
    random = np.random.default_rng(0)
    for count in CHECKED_BATCHES:
        rows, failure = graph.made_up_rows(count, random), f"Nothing was written: on a batch of {count}, the ONNX model"
        try:
            outputs = session.run(graph.outputs, graph.inputs(rows))
        except Exception as error:  # onnxruntime's errors have no common class
            raise UserError(f"{failure} fails. {' '.join(str(error).split())}") from None
        if not graph.agrees(rows, dict(zip(graph.outputs, outputs, strict=True))):
            raise UserError(f"{failure} scores otherwise than the original.")
    return {
        side: {value.name: {"type": value.type, "shape": value.shape} for value in values}
        for side, values in (("inputs", session.get_inputs()), ("outputs", session.get_outputs()))
    }
