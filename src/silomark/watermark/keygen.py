"""Makes an owner key: chooses the tensors that carry the mark, and a fresh secret."""

import math
from collections.abc import Sequence

import numpy as np
from pydantic import SecretStr

from silomark.errors import ModelError, nearest
from silomark.keystream import derive, fresh_seed
from silomark.models.weights import Array, Weights, digest, find_ties, is_real
from silomark.study.settings import ProjectionSettings, WatermarkSettings
from silomark.watermark.key import (
    MAX_PROJECTION_ENTRIES,
    PURPOSES,
    Carrier,
    OwnerKey,
    Projection,
    Purpose,
)
from silomark.watermark.locating import sketch

MIN_WEIGHTS = 1000
MIN_WEIGHTS_TO_TRACE = 5000
_WEIGHTS_PER_BIT = 16
_PREFERRED_WEIGHTS_PER_BIT = 144


def new_key(
    start: Weights,
    matrices: Sequence[str],
    settings: WatermarkSettings,
    *,
    owner: str,
    study: str | None = None,
) -> OwnerKey:
    """Make a key for the model `start`, whose trained matrices are named in `matrices`."""
    sizes = {name: start[name].size for name in matrices if start[name].size}
    projection = None
    if settings.method == "projection":
        name = projection_tensor(sizes, settings.projection)
        projection = Projection(
            tensor=name,
            bits=settings.projection.bits,
            positions=sizes[name] // 2,
            threshold=settings.projection.threshold,
        )
    elif (total := sum(sizes.values())) < MIN_WEIGHTS:
        raise ModelError(
            f"The model has {total:,} weights in trained matrices, and the mark needs "
            f'{MIN_WEIGHTS:,}. Use a larger model (kind = "mlp" with hidden = [128, 128]), '
            "freeze fewer layers, or set enabled = false under [watermark]."
        )
    return OwnerKey(
        owner=owner,
        study=study,
        start_model=digest(start),
        method=settings.method,
        carriers=tuple(
            Carrier(
                name=name,
                shape=start[name].shape,
                scale=_scale(name, start[name]),
                sketch=sketch(start[name]),
            )
            for name in sizes
        ),
        projection=projection,
        seeds=fresh_seeds(),
    )


def fresh_seeds() -> dict[Purpose, SecretStr]:
    secret = fresh_seed()
    return {purpose: SecretStr(derive(secret, purpose).hex()) for purpose in PURPOSES}


def refuse_untraceable(weights: int, otherwise: str) -> None:
    if weights < MIN_WEIGHTS_TO_TRACE:
        raise ModelError(
            f"The model has {weights:,} weights in trained matrices, and fingerprints need "
            f"{MIN_WEIGHTS_TO_TRACE:,}. Use a larger model, or {otherwise}."
        )


def likely_matrices(weights: Weights) -> list[str]:
    """The trained matrices of a bare `state_dict`: no repeats of tied ones, and no masks."""
    ties = find_ties(weights)
    return [
        name
        for name, array in weights.items()
        if is_real(array.dtype) and array.ndim >= 2 and name not in ties and not _is_mask(array)
    ]


def _is_mask(array: Array) -> bool:
    def plain_values(values: Array) -> bool:
        return bool(((values == 0) | (values == 1) | (values == -np.inf)).all())

    return plain_values(array.flat[:64]) and plain_values(array) and bool(array.any())


def _scale(name: str, array: Array) -> float:
    rms = float(np.linalg.norm(array.astype(np.float64))) / math.sqrt(array.size)
    if not math.isfinite(rms):
        raise ModelError(f"Tensor '{name}' holds NaN or infinity. Mark a model that works.")
    # A tensor that starts at zero grows to about the size of an ordinary start.
    ordinary = (3 * array.size / len(array)) ** -0.5
    return rms if rms > ordinary / 100 else ordinary


def projection_tensor(sizes: dict[str, int], settings: ProjectionSettings) -> str:
    smallest, largest = _WEIGHTS_PER_BIT * settings.bits, MAX_PROJECTION_ENTRIES // settings.bits
    if settings.tensor is not None:
        if settings.tensor not in sizes:
            raise ModelError(
                f"The model trains no matrix '{settings.tensor}'.{nearest(settings.tensor, sizes)}"
            )
        sizes = {settings.tensor: sizes[settings.tensor]}
    fitting = [name for name, size in sizes.items() if smallest <= size <= largest]
    if not fitting:
        raise ModelError(
            f"A projection mark of {settings.bits} bits needs a matrix of {smallest:,} to "
            f"{largest:,} weights, and the largest on offer has {max(sizes.values(), default=0):,}."
            " Change 'bits' or 'tensor' under [watermark.projection], or use the additive method."
        )
    preferred = _PREFERRED_WEIGHTS_PER_BIT * settings.bits
    return min(fitting, key=lambda name: abs(math.log(sizes[name] / preferred)))
