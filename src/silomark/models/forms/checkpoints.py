"""PyTorch checkpoints, through torch's restricted loader."""

import argparse
import io
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from silomark.errors import ModelError
from silomark.files import write_atomic
from silomark.models.forms.stored import Stored
from silomark.models.weights import Weights, read_model, to_state_dict

MAX_NESTING = 32
_PACKED = "_packed_params._packed_params"


def _inert_classes() -> list[Any]:
    """What training scripts store beside the weights. None of it can run anything."""
    makers: list[Any] = [np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]]
    under_numpy_1 = [(maker, f"numpy.core.multiarray.{maker.__name__}") for maker in makers]
    numbers = {type(np.dtype(code)) for code in "?bhilBHILqQefd"}
    return [*makers, *under_numpy_1, *numbers, np.dtype, np.ndarray, argparse.Namespace]


def open_checkpoint(path: Path) -> Stored:
    try:
        with torch.serialization.safe_globals(_inert_classes()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with path.open("rb") as file:  # Given a path, torch would trust its suffix.
                checkpoint = torch.load(file, map_location="cpu", weights_only=True)
    except Exception:
        raise ModelError(
            f"{path} is damaged, or holds pickled code such as a whole model, which is never "
            "run. In a sandbox, load it and save only its weights: "
            "torch.save(model.state_dict(), path)."
        ) from None
    tensors = dict(_tensors(checkpoint, (), set(), path))
    effective = _effective(tensors)

    def write(out: Path, weights: Weights) -> None:
        for name, tensor in to_state_dict(weights).items():
            tensors[name].detach().copy_(tensor)  # In place, so that ties stay ties.
        _save(out, checkpoint)

    def write_bare(out: Path, weights: Weights, _: object) -> None:
        inner = {re.sub(r"^(model_)?state_dict\.", "", name): a for name, a in weights.items()}
        _save(out, to_state_dict(inner))

    plain = all(effective.get(name) is tensor for name, tensor in tensors.items())
    why_not = None if plain else "it is pruned or quantised. Mark the model before that"
    return Stored(read_model(effective)[0], write, write_bare, unmarkable=why_not)


def _save(out: Path, checkpoint: Any) -> None:
    torch.save(checkpoint, content := io.BytesIO())
    write_atomic(out, content.getvalue())


def _tensors(
    item: Any, names: tuple[str, ...], seen: set[int], path: Path
) -> Iterator[tuple[str, torch.Tensor]]:
    if len(names) > MAX_NESTING:
        raise ModelError(f"{path} nests over {MAX_NESTING} deep. Save only the model's state_dict.")
    if isinstance(item, torch.Tensor):
        yield ".".join(names), item
    elif isinstance(item, Mapping | list | tuple) and id(item) not in seen:
        seen.add(id(item))
        is_optimiser = isinstance(item, Mapping) and "param_groups" in item
        parts = item.items() if isinstance(item, Mapping) else enumerate(item)
        for name, part in [] if is_optimiser else parts:
            yield from _tensors(part, (*names, str(name)), seen, path)


def _effective(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The weights that the model computes with."""
    found = {}
    for name, tensor in tensors.items():
        dense = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
        stem = name.removesuffix("_orig")
        if stem != name and (mask := tensors.get(f"{stem}_mask")) is not None:
            found[stem] = dense * mask if mask.shape == dense.shape else dense
        elif not (name.endswith("_mask") and f"{name.removesuffix('_mask')}_orig" in tensors):
            found[name.replace(f"{_PACKED}.0", "weight").replace(f"{_PACKED}.1", "bias")] = dense
    return found
