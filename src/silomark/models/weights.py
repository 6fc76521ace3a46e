"""A model's tensors as NumPy arrays, and their safetensors files. Imports no torch."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from silomark.errors import ModelError
from silomark.files import StrPath, explained, write_atomic

if TYPE_CHECKING:
    import torch

Array = NDArray[Any]
Weights = dict[str, Array]
ModelLike: TypeAlias = "StrPath | Mapping[str, Any] | torch.nn.Module"


def _bfloat16() -> np.dtype[Any]:
    """The import teaches NumPy the type, and takes longer than all the rest of `verify`."""
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def is_real(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype.name == "bfloat16"


def read_model(model: ModelLike) -> tuple[Weights, dict[str, str]]:
    """Return the tensors and metadata of a safetensors file, a `state_dict` or a module."""
    if isinstance(model, str | os.PathLike):
        return _read_file(Path(model))
    state = model if isinstance(model, Mapping) else model.state_dict()
    return {name: _to_array(tensor) for name, tensor in state.items()}, {}


def _read_file(path: Path) -> tuple[Weights, dict[str, str]]:
    try:
        with explained("read", path), safetensors.safe_open(path, "numpy", backend="pread") as file:
            names = file.keys()
            if any(file.get_slice(name).get_dtype() == "BF16" for name in names):
                _bfloat16()
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:
        raise ModelError(
            f"{path} cannot be read as a safetensors file ({error}). Copy it again, or save "
            "the model with safetensors.torch.save_file(model.state_dict(), path)."
        ) from None


def write_model(
    path: Path, weights: Weights, metadata: Mapping[str, str], *, private: bool = False
) -> None:
    packed = {name: np.asarray(array, order="C") for name, array in weights.items()}
    write_atomic(path, safetensors.numpy.save(packed, dict(metadata) or None), private=private)


def _to_array(tensor: Any) -> Array:
    if not hasattr(tensor, "detach"):
        return np.asarray(tensor)
    import torch  # Already loaded: the caller handed us one of its tensors.

    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        reinterpreted: Array = tensor.view(torch.int16).numpy().view(_bfloat16())
        return reinterpreted
    return np.asarray(tensor.numpy())


def to_state_dict(weights: Weights) -> "dict[str, torch.Tensor]":
    import torch

    def to_tensor(array: Array) -> torch.Tensor:
        array = np.require(array, requirements=["C", "W"])
        if array.dtype.name == "bfloat16":
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    return {name: to_tensor(array) for name, array in weights.items()}


def digest(weights: Weights) -> str:
    """SHA-256 over names, types, shapes and values, whatever file they came in."""
    hashed = hashlib.sha256()
    for name, array in sorted(weights.items()):
        hashed.update(f"{name}\0{array.dtype.name}\0{list(array.shape)}\0".encode())
        hashed.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return hashed.hexdigest()


def find_ties(weights: Weights) -> dict[str, str]:
    """Map each matrix that repeats an earlier one, as a tied weight does, to that one."""
    candidates: dict[tuple[tuple[int, ...], bytes], list[str]] = {}
    ties = {}
    for name, array in weights.items():
        head = array.flat[:64]
        # Constant tensors are equal by chance, not by tying.
        if array.ndim < 2 or not array.size or (head == head[0]).all():
            continue
        alike = candidates.setdefault((array.shape, head.tobytes()), [])
        if twin := next((other for other in alike if np.array_equal(weights[other], array)), None):
            ties[name] = twin
        else:
            alike.append(name)
    return ties
