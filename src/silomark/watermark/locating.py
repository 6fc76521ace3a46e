"""Finds a key's tensors in a suspect, whatever they are called there. It uses no secret."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from silomark.models.forms import unwrapped
from silomark.models.weights import Array, Weights, is_real
from silomark.watermark.key import Carrier
from silomark.watermark.views import usable

_SKETCH_ROWS, _SIGNS_A_ROW, _FEWEST_SIGNS = 4096, 16, 1024
_RECOGNISED, _NEGATED = 5.0, -2.9
_FEWEST_NEGATED = 0.02


@dataclass(frozen=True, repr=False)
class Located:
    weights: Weights
    """Under the key's names and shapes."""
    guessed: set[str]
    """Those that only their shape and order speak for."""


def _sampled(array: Array) -> Array:
    """A few evenly spaced weights from each of the first rows."""
    rows, width = min(len(array), _SKETCH_ROWS), array.size // len(array)
    count = min(width, max(_SIGNS_A_ROW, -(-_FEWEST_SIGNS // rows)))
    row = np.arange(rows)[:, None]
    places = row * width + (row + np.arange(count) * width // count) % width
    return usable(array.flat[places])


def sketch(array: Array) -> str:
    return np.packbits(_sampled(array) > 0).tobytes().hex()


def _agreement(carrier: Carrier, array: Array) -> Array:
    """+1 where a sampled sign is the sketch's, -1 where it is not, and 0 for a pruned weight."""
    signs = np.sign(_sampled(array.reshape(carrier.shape)))
    bits = np.unpackbits(np.frombuffer(bytes.fromhex(carrier.sketch), np.uint8), count=signs.size)
    return np.asarray(signs * (2.0 * bits - 1).reshape(signs.shape))


def _by_row(agreement: Array) -> Array:
    """Each row's agreement, in standard deviations."""
    return np.asarray(agreement.sum(axis=1) / np.sqrt(np.abs(agreement).sum(axis=1).clip(1)))


def _likeness(carrier: Carrier, array: Array) -> float:
    """How far the signs agree with the sketch, in standard deviations."""
    rows = _by_row(_agreement(carrier, array))
    # A negated row counts too. Chance negates so few that they add only about 0.01 a row.
    return float(np.where(rows <= _NEGATED, -rows, rows).sum()) / math.sqrt(len(rows))


def _upright(carrier: Carrier, array: Array) -> Array:
    """Turn back the rows that were negated, as by folding in a BatchNorm's negative scale."""
    array = array.reshape(carrier.shape)
    negated = np.flatnonzero(_by_row(_agreement(carrier, array)) <= _NEGATED)
    if len(negated) <= _FEWEST_NEGATED * len(array) or not is_real(array.dtype):
        return array
    upright = array.copy()
    upright[negated] *= -1
    return upright


def _squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(side for side in shape if side != 1)


def _same_name(first: str, second: str) -> bool:
    first, second = unwrapped(first), unwrapped(second)
    return f".{first}".endswith(f".{second}") or f".{second}".endswith(f".{first}")


def _natural(name: str) -> list[str]:
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def locate(weights: Weights, carriers: Sequence[Carrier]) -> Located:
    """Match by name, then by the sketch of the starting weights, and last by shape and order."""
    by_shape: dict[tuple[int, ...], list[tuple[str, Array, bool]]] = {}
    for name in sorted(weights, key=_natural):
        array = weights[name]
        if array.ndim >= 2 and array.dtype.kind not in "cSUO":
            by_shape.setdefault(_squeezed(array.shape), []).append((name, array, False))
            if array.ndim == 2:  # Exporters transpose.
                by_shape.setdefault(_squeezed(array.T.shape), []).append((name, array.T, True))

    found: Weights = {}
    claimed, guessed = set(), set()
    for carrier in carriers:
        fitting = by_shape.get(_squeezed(carrier.shape), [])
        named = [entry for entry in fitting if _same_name(entry[0], carrier.name)]
        ranked = [
            (likeness if likeness >= _RECOGNISED else 0, name == carrier.name, not turned, -place)
            for place, (name, array, turned) in enumerate(named or fitting)
            for likeness in [_likeness(carrier, array)]
        ]
        if ranked and (named or max(ranked)[0]):
            name, array, _ = (named or fitting)[-max(ranked)[3]]
            found[carrier.name] = _upright(carrier, array)
            claimed.add(name)
    for carrier in (carrier for carrier in carriers if carrier.name not in found):
        # A tensor of this name in another shape was replaced: no other stands in for it.
        replaced = any(_same_name(name, carrier.name) for name in weights)
        free = [e for e in by_shape.get(_squeezed(carrier.shape), []) if e[0] not in claimed]
        if free and not replaced:
            found[carrier.name] = free[0][1].reshape(carrier.shape)
            claimed.add(free[0][0])
            guessed.add(carrier.name)
    return Located(found, guessed)
