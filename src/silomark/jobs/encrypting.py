"""One model under encryption: encrypt it, mark it blind, and decrypt it."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from silomark.aggregation.ckks.affine import all_rotation_steps
from silomark.aggregation.ckks.secret import SiteKey
from silomark.aggregation.ckks.summing import CkksCoordinator, CkksSum
from silomark.errors import ModelError, OwnerKeyError
from silomark.files import StrPath
from silomark.models.layout import Layout
from silomark.models.weights import ModelLike, read_model, to_state_dict
from silomark.study.loading import parse_section
from silomark.study.settings import WatermarkSettings
from silomark.watermark.finished import mark_blind
from silomark.watermark.key import OwnerKey
from silomark.watermark.key_file import as_key

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class EncryptedModel:
    """Ciphertexts, and the tensors' names and shapes. It holds nothing that decrypts."""

    layout: Layout = field(repr=False)
    chunks: tuple[bytes, ...] = field(repr=False)
    evaluation_keys: bytes | None = field(repr=False)
    marked: bool = False


def encrypt(model: ModelLike, key: SiteKey, *, projection: str | None = None) -> EncryptedModel:
    """Encrypt a model. For a projection mark, name the tensor that is to carry it."""
    weights = read_model(model)[0]
    layout, keys = Layout.of(weights), None
    if projection is not None:
        layout, keys = layout.projecting(projection), key.evaluation_keys(all_rotation_steps())
    return EncryptedModel(layout, tuple(key.seal(weights, layout)), keys)


def mark_encrypted(
    model: EncryptedModel, key: OwnerKey | StrPath, *, strength: float = 1.0
) -> EncryptedModel:
    """Mark a model without being able to read it."""
    key = as_key(key)
    parse_section(WatermarkSettings, {"strength": strength})
    if model.marked:
        raise ModelError("This ciphertext is marked already. Mark the one that encrypt() returned.")
    shapes = {tensor.name: tensor.shape for tensor in model.layout.tensors}
    if misfits := [c.name for c in key.carriers if shapes.get(c.name) != c.shape]:
        raise OwnerKeyError(f"The key belongs to another model: '{misfits[0]}' does not fit.")
    total = _loaded(model)
    mark_blind(total, key, strength)
    return replace(model, chunks=tuple(total.export()), evaluation_keys=None, marked=True)


def decrypt(model: EncryptedModel, key: SiteKey) -> "dict[str, torch.Tensor]":
    """Return the `state_dict`, with fresh noise of about 1e-6 that protects the key."""
    is_downloadable = model.evaluation_keys is None
    chunks = iter(model.chunks) if is_downloadable else _loaded(model).export()
    return to_state_dict(key.open(chunks, model.layout))


def _loaded(model: EncryptedModel) -> CkksSum:
    side = CkksCoordinator()
    if model.evaluation_keys is not None:
        side.accept_evaluation_keys(model.evaluation_keys)
    total = side.new_sum(model.layout)
    total.include(iter(model.chunks))
    return total
