"""Imputing and scaling, from sums that sites can add up exactly."""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property
from typing import Self

import numpy as np

from silomark.data.schema import Array, Schema
from silomark.study.settings import Section

_FRACTION_BITS = 64
MOMENT_BITS = 287
"""Room for 2^39 squares of values up to 1e18, at twice the fraction's bits."""
_BLOCK_VALUES = 1 << 18
# The model file holds each mean and deviation, which would give away one or two values.
_FEWEST_VALUES = 3


def moment_count(schema: Schema) -> int:
    """Three sums for each column or channel, and three for a regression's target."""
    return 0 if schema.form == "dataset" else 3 * (schema.shape[0] + (not schema.answers))


def moments(x: Array, y: Array, rows: Array, schema: Schema) -> list[int]:
    """The count, sum and sum of squares of each column or channel, in fixed point."""
    sums = _moments(x, rows)
    return sums if schema.answers else sums + _moments(y[:, None], rows)


def _moments(x: Array, rows: Array) -> list[int]:
    width = x.shape[1]
    blocks = np.array_split(rows, max(1, min(len(rows), x.size // _BLOCK_VALUES)))
    counts, sums, squares = np.zeros((3, width))
    centres = np.full(width, np.nan)
    for block in blocks:
        values = x[block].reshape(len(block), width, -1).astype(np.float64, copy=False)
        # Measured from one of the column's own values, a constant has exactly no variance.
        if (unset := np.isnan(centres)).any():
            centres[unset] = np.fmax.reduce(values, axis=(0, 2))[unset]
        values -= centres[:, None]
        missing = np.isnan(values)
        values[missing] = 0
        counts += missing[:, 0].size - missing.sum(axis=(0, 2))
        sums += np.einsum("ijk->j", values)
        squares += np.einsum("ijk,ijk->j", values, values)
    found = []
    for count, centre, total, square in zip(
        map(int, counts), np.nan_to_num(centres), sums, squares, strict=True
    ):
        c, s = _fixed(centre, _FRACTION_BITS), _fixed(total, _FRACTION_BITS)
        about_zero = _fixed(square, 2 * _FRACTION_BITS) + 2 * c * s + count * c * c
        found += [count, s + count * c, about_zero]
    return found


def _fixed(value: float, bits: int) -> int:
    return round(math.ldexp(value, bits))


def _mean_and_deviation(count: int, total: int, square: int) -> tuple[float, float]:
    if count < _FEWEST_VALUES:
        return 0.0, 0.0
    unit = count << _FRACTION_BITS
    variance = Fraction(count * square - total * total, unit * unit)
    return float(Fraction(total, unit)), math.sqrt(max(0.0, float(variance)))


class Scaling(Section):
    """A missing value becomes the mean. A column that never varied has gain 0."""

    mean: tuple[float, ...]
    gain: tuple[float, ...]
    target_mean: float = 0.0
    target_deviation: float = 1.0
    limit: float | None = None
    """Scaled inputs are cut to this, where the scaling itself is noisy."""

    @classmethod
    def from_moments(cls, sums: Sequence[int], schema: Schema) -> Self:
        found = [_mean_and_deviation(*sums[at : at + 3]) for at in range(0, len(sums), 3)]
        target_mean, target_deviation = (0.0, 1.0) if schema.answers else found.pop()
        # Indicators are only centred: scaled, a rare category would dwarf everything else.
        indicators = [bool(kinds) for _, kinds in schema.features for _ in kinds or [None]]
        gains = [
            0.0 if not deviation else 1.0 if indicator else 1 / deviation
            for (_, deviation), indicator in zip(
                found, indicators or [False] * len(found), strict=True
            )
        ]
        return cls(
            mean=tuple(mean for mean, _ in found),
            gain=tuple(gains),
            target_mean=target_mean,
            target_deviation=target_deviation or 1.0,
        )

    @cached_property
    def _arrays(self) -> Array:
        return np.array([self.mean, self.gain])

    def inputs(self, x: Array) -> Array:
        mean, gain = self._arrays.reshape(2, -1, *[1] * (x.ndim - 2))
        scaled: Array = ((x - mean) * gain).astype(np.float32, order="C")
        scaled[np.isnan(scaled)] = 0
        return scaled if self.limit is None else scaled.clip(-self.limit, self.limit)

    def targets(self, y: Array) -> Array:
        scaled: Array = ((y - self.target_mean) / self.target_deviation).astype(np.float32)
        return scaled

    def predictions(self, outputs: Array) -> Array:
        restored: Array = outputs.astype(np.float64) * self.target_deviation + self.target_mean
        return restored
