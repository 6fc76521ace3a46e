"""Marks and verifies finished models. Imports no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from silomark.errors import FileError, ModelError, OwnerKeyError
from silomark.files import StrPath, refuse_existing
from silomark.models.weights import (
    ModelLike,
    Weights,
    digest,
    read_model,
    to_state_dict,
    write_model,
)
from silomark.study.loading import parse_section
from silomark.study.settings import WatermarkSettings
from silomark.watermark.finished import mark_clear, relative_change
from silomark.watermark.key import OwnerKey, as_key
from silomark.watermark.keygen import likely_matrices, new_key
from silomark.watermark.pattern import matching
from silomark.watermark.verdict import Verdict, judge

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Marking:
    verdict: Verdict
    """On the marked model, as it was written."""
    change: float
    """The length of the change, as a share of the marked tensors' own."""
    key_created: bool


def load_weights(model: StrPath) -> "dict[str, torch.Tensor]":
    """Read a safetensors file as a `state_dict`."""
    return to_state_dict(read_model(model)[0])


def create_key(
    model: ModelLike,
    *,
    owner: str,
    scheme: str = "additive",
    bits: int | None = None,
    tensor: str | None = None,
) -> OwnerKey:
    """Make a fresh key for `model`. `bits` and `tensor` are for the projection scheme."""
    chosen = {"bits": bits, "tensor": tensor}
    projection = {name: value for name, value in chosen.items() if value is not None}
    settings = parse_section(WatermarkSettings, {"method": scheme, "projection": projection})
    weights = read_model(model)[0]
    return new_key(weights, likely_matrices(weights), settings, owner=owner)


def verify(model: ModelLike, key: OwnerKey | StrPath) -> Verdict:
    """Judge whether a safetensors file, a `state_dict` or a module carries the key's mark."""
    key = as_key(key)
    return judge(read_model(model)[0], key)


def mark(
    model: ModelLike,
    key: OwnerKey | StrPath,
    out: StrPath,
    *,
    owner: str | None = None,
    scheme: str | None = None,
    bits: int | None = None,
    tensor: str | None = None,
    strength: float = 1.0,
    force: bool = False,
) -> Marking:
    """Write a marked copy of a finished model to `out`. A missing key file is created."""
    out = Path(out)
    refuse_existing(out, force=force)
    key_path = None if isinstance(key, OwnerKey) else Path(key)
    if key_path is not None and key_path.resolve() == out.resolve():
        raise FileError("The key and the marked model need different paths.")
    parse_section(WatermarkSettings, {"strength": strength})
    weights, metadata = read_model(model)
    created = key_path is not None and not key_path.exists()
    if created:
        owner, scheme = owner or "unnamed owner", scheme or "additive"
        key = create_key(weights, owner=owner, scheme=scheme, bits=bits, tensor=tensor)
    else:
        key = as_key(key)
        _check_belongs(key, weights, owner=owner, scheme=scheme, bits=bits, tensor=tensor)
    marked = mark_clear(weights, key, strength)
    verdict = judge(marked, key)
    if not verdict.marked:
        raise ModelError("The mark would be too weak to verify. Raise the strength.")
    if created and key_path is not None:
        key.save(key_path)  # First: a marked model without its key would be worthless.
    write_model(out, marked, metadata)
    return Marking(verdict, round(relative_change(weights, marked, key), 4), created)


def _check_belongs(key: OwnerKey, weights: Weights, **asked: Any) -> None:
    held = {
        "owner": key.owner,
        "scheme": key.method,
        "bits": key.projection.bits if key.projection else None,
        "tensor": key.carriers[0].name if key.projection else None,
    }
    for name, value in asked.items():
        if value is not None and value != held[name]:
            raise OwnerKeyError(
                f"The key's {name} is {held[name]!r}, not {value!r}. Leave that option out, or "
                "name a new key file."
            )
    fits = len(matching(key.carriers, weights)) == len(key.carriers)
    if not fits or not (digest(weights) == key.start_model or judge(weights, key).marked):
        raise OwnerKeyError("The key belongs to another model. Name a new key file for this one.")
