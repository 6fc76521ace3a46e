"""ONNX models. Only their tensors are read; the graph is never run."""

from pathlib import Path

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

    fits = sum(array.nbytes for array in weights.values()) < 0.99 * _MAX_PROTOBUF_BYTES
    why_not = None if fits else "it has over 2 GB of weights. Mark the model before exporting it"
    return Stored(weights, write, unmarkable=why_not)
