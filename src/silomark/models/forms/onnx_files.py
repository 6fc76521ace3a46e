"""ONNX models. Only their tensors are read; the graph is never run."""

from pathlib import Path
from typing import Any

import onnx
from onnx import numpy_helper

from silomark.errors import ModelError
from silomark.files import check_size, write_atomic
from silomark.models.forms.stored import Stored
from silomark.models.weights import Weights

_MAX_PROTOBUF_BYTES = (2 << 30) - 1


def open_onnx(path: Path) -> Stored:
    check_size(path, _MAX_PROTOBUF_BYTES, "an ONNX file")
    try:
        # onnx refuses external data from outside the model's own folder.
        model = onnx.load(path, format="protobuf")
        tensors = {str(tensor.name): tensor for tensor in model.graph.initializer} | {
            str(node.output[0]): node.attribute[0].t
            for node in model.graph.node
            if node.op_type == "Constant" and node.attribute[0].HasField("t")
        }
        weights = {name: numpy_helper.to_array(tensor) for name, tensor in tensors.items()}
    except Exception:
        weights = {}
    if not weights:
        raise ModelError(
            f"{path} is not a model that silomark reads: safetensors, a PyTorch checkpoint, ONNX "
            "(with any external data beside it), .npz or a Hugging Face folder."
        )

    def write(out: Path, changed: Weights) -> None:
        for name, array in changed.items():
            if array is not weights[name]:
                tensors[name].CopyFrom(numpy_helper.from_array(array, tensors[name].name))
        write_atomic(out, model.SerializeToString())

    def write_bare(out: Path, changed: Weights, _: object) -> None:
        model.DiscardUnknownFields()
        parts: list[Any] = [model, model.graph, *model.graph.node, *model.graph.initializer]
        for part in parts:
            part.ClearField("doc_string")
            part.ClearField("metadata_props")
        unused = unused_tensors(model)
        for tensor in [tensor for tensor in model.graph.initializer if tensor.name in unused]:
            model.graph.initializer.remove(tensor)
        write(out, {name: array for name, array in changed.items() if name not in unused})

    fits = sum(array.nbytes for array in weights.values()) < 0.99 * _MAX_PROTOBUF_BYTES
    why_not = None if fits else "it has over 2 GB of weights. Mark the model before exporting it"
    return Stored(weights, write, write_bare, unmarkable=why_not)


def unused_tensors(model: onnx.ModelProto) -> set[str]:
    graphs, used = [model.graph], {output.name for output in model.graph.output}
    while graphs:
        graph = graphs.pop()
        used |= {name for node in graph.node for name in node.input}
        graphs += [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
    return {tensor.name for tensor in model.graph.initializer} - used
