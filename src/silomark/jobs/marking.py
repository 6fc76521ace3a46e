"""Marks finished models."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from silomark.errors import FileError, ModelError, OwnerKeyError
from silomark.files import StrPath, refuse_existing
from silomark.jobs.keys import remember_recipients
from silomark.models.forms import open_model
from silomark.models.weights import ModelLike, Weights, digest, to_state_dict
from silomark.study.loading import parse_section
from silomark.study.settings import Study, WatermarkSettings
from silomark.watermark.finished import mark_clear, relative_change
from silomark.watermark.key import IN_WEIGHTS, OwnerKey, Recipient
from silomark.watermark.key_file import as_key, save_key
from silomark.watermark.keygen import likely_matrices, new_key, refuse_untraceable
from silomark.watermark.suspect import Suspect
from silomark.watermark.tracing import Scores
from silomark.watermark.verdict import Verdict, judge

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Marking:
    verdict: Verdict
    """On the marked model, as it was written."""
    change: float | None
    """The length of the change, as a share of the weight matrices' own."""
    cost: float | None
    """For a scheme that trains, the accuracy lost on the study's test rows, instead."""
    key_created: bool


def load_weights(model: StrPath) -> "dict[str, torch.Tensor]":
    """Read a model file as a `state_dict`."""
    return to_state_dict(open_model(model).weights)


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
    weights = open_model(model).weights
    return new_key(weights, likely_matrices(weights), settings, owner=owner)


def mark(
    model: ModelLike,
    key: OwnerKey | StrPath,
    out: StrPath,
    *,
    owner: str | None = None,
    recipient: str | None = None,
    scheme: str | None = None,
    bits: int | None = None,
    tensor: str | None = None,
    strength: float = 1.0,
    study: Study | StrPath | None = None,
    size: int | None = None,
    from_scratch: bool = False,
    passphrase: str | None = None,
    force: bool = False,
) -> Marking:
    """Write a marked copy of a finished model to `out`, in the form that it came in.

    A missing key file is created. With `recipient`, the copy is fingerprinted too, and the key
    file remembers the name. A published `scheme` trains on the rows of `study`, with `size`
    triggers or bits.
    """
    out, key_path = Path(out), None if isinstance(key, OwnerKey) else Path(key)
    refuse_existing(out, force=force)
    if key_path is not None and key_path.resolve().is_relative_to(out.resolve()):
        raise FileError("The key would be overwritten by the copy, or go out with it. Move it.")
    if key_path is None and recipient is not None:
        raise OwnerKeyError("A recipient is remembered in the key's file. Pass the key's path.")
    parse_section(WatermarkSettings, {"strength": strength})
    stored = open_model(model)
    if stored.unmarkable:
        raise ModelError(f"This model cannot be marked: {stored.unmarkable}.")
    weights, created = stored.weights, key_path is not None and not key_path.exists()
    held = None if created else as_key(key, passphrase)
    scheme = scheme and scheme.strip().lower()
    if held is not None:
        _check_options(held, owner=owner, scheme=scheme, bits=bits, tensor=tensor, size=size)
    scheme, cost = held.method if held else scheme or "additive", None
    named = None if recipient is None else _recipient(held, recipient)
    name = named.name if named else None
    if scheme in IN_WEIGHTS:
        if size is not None or from_scratch:
            raise ModelError(f"--size and --from-scratch are not for the scheme '{scheme}'.")
        owner = owner or "unnamed owner"
        key = held or create_key(weights, owner=owner, scheme=scheme, bits=bits, tensor=tensor)
        marked, verdict = _in_weights(weights, key, strength, name)
    else:
        from silomark.jobs.teaching import teach  # The other two do without torch.

        if key_path is None or bits or tensor or strength != 1:
            raise ModelError(f"'{scheme}' takes a key's path, and no bits, tensor or strength.")
        options: dict[str, Any] = {"size": size, "from_scratch": from_scratch}
        marked, key, verdict, cost = teach(
            stored, study, scheme, held, owner=owner, recipient=name, **options
        )
    change = round(relative_change(weights, marked, key), 4) if cost is None else None
    # The key first: a marked copy that it does not know would be worthless.
    if created and key_path:
        save_key(key.remembering([named] if named else []), key_path, passphrase=passphrase)
    elif named and key_path:
        remember_recipients(key_path, [named], passphrase)
    stored.write(out, marked)
    return Marking(verdict, change, cost, created)


def _in_weights(
    weights: Weights, key: OwnerKey, strength: float, recipient: str | None
) -> tuple[Weights, Verdict]:
    is_original = digest(weights) == key.start_model
    fits = all(c.name in weights and weights[c.name].shape == c.shape for c in key.carriers)
    if not fits or not (is_original or judge(weights, key).marked):
        raise OwnerKeyError("The key belongs to another model. Name a new key file for this one.")
    if recipient is not None:
        refuse_untraceable(key.size, "leave out the recipient")
    marked = mark_clear(weights, key, strength, recipient)
    if not (verdict := judge(marked, key)).marked:
        raise ModelError("The mark would be too weak to verify. Raise the strength.")
    if recipient is not None and not is_original:
        _refuse_others_fingerprints(marked, key, recipient)
    return marked, verdict


def _recipient(key: OwnerKey | None, name: str) -> Recipient:
    name = name.strip()
    if not 0 < len(name) <= 200:
        raise OwnerKeyError("A recipient's name needs 1 to 200 characters.")
    earlier = key.recipients if key else ()
    known = next((r for r in earlier if r.name.casefold() == name.casefold()), None)
    if known and known.copies:
        raise OwnerKeyError(f"'{name}' is a site, which has its own copy. Choose another name.")
    return known or Recipient(name=name)


def _refuse_others_fingerprints(marked: Weights, key: OwnerKey, recipient: str) -> None:
    accused = Scores(Suspect(marked, key).views(), key).accused() if key.recipients else []
    if others := [found.recipient for found in accused if found.recipient != recipient]:
        raise ModelError(
            f"This model carries the fingerprint of '{others[0]}', who would be blamed for a leak "
            "of the new copy. Start from the original, or from a site's final copy."
        )


def _check_options(key: OwnerKey, **asked: Any) -> None:
    key.seed("fingerprint")  # A judge's key is refused.
    held = {
        "owner": key.owner,
        "scheme": key.method,
        "size": key.kit.size if key.kit else None,
        "bits": key.projection.bits if key.projection else None,
        "tensor": key.projection.tensor if key.projection else None,
    }
    for name, value in asked.items():
        if value is not None and value != held[name]:
            raise OwnerKeyError(
                f"The key's {name} is {held[name]!r}, not {value!r}. Leave that option out, or "
                "name a new key file."
            )
