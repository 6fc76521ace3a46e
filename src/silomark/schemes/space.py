"""What a valid input is, so that triggers look like the rows or images that a model takes."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from silomark import keystream
from silomark.data.scaling import Scaling
from silomark.data.schema import Array, Schema
from silomark.errors import ModelError
from silomark.training.bench import Examples

_SHARES = np.linspace(0.02, 0.98, 33)


@dataclass(frozen=True, repr=False)
class Space:
    schema: Schema
    levels: Array
    """Rising values along the first axis: each column's quantiles, or an image's range."""

    @classmethod
    def of(cls, schema: Schema, x: Array) -> Self:
        if len(schema.shape) not in (1, 3) or (x.dtype == np.int64 and schema.form == "dataset"):
            raise ModelError("This scheme is for tables and images. Use the additive one.")
        if len(schema.shape) == 3:
            return cls(schema, np.array([np.nanmin(x), np.nanmax(x)], float))
        known = np.where(np.isnan(x).all(axis=0), 0, x)
        return cls(schema, np.nanquantile(known, _SHARES, axis=0, method="nearest").astype(float))

    @classmethod
    def standard(cls, schema: Schema, scaling: Scaling | None) -> Self:
        """From the pooled scaling alone, which is all that a study's sites have in common."""
        mean, gain = np.array([scaling.mean, scaling.gain] if scaling else [[0.0], [1.0]])
        deviation = np.divide(1, gain, out=np.zeros_like(gain), where=gain > 0)
        if len(schema.shape) == 3:
            return cls(schema, mean.mean() + np.array([0, 2 * deviation.mean()]))
        levels = mean + np.linspace(-2, 2, len(_SHARES))[:, None] * deviation
        return cls(schema, np.broadcast_to(levels, (len(_SHARES), *schema.shape)))

    @property
    def is_image(self) -> bool:
        return len(self.schema.shape) == 3

    @property
    def reach(self) -> Array:
        return np.asarray(self.levels[-1] - self.levels[0])

    def at(self, shares: Array) -> Array:
        """The valid inputs nearest to these places, from 0 to 1, in each column's range."""
        x = self.levels[0] + shares * self.reach
        for _, kinds, span in self.schema.spans:
            x[:, span] = shares[:, span] if kinds else x[:, span]
        return self.valid(x)

    def valid(self, x: Array) -> Array:
        if self.is_image:
            clipped = x.clip(*self.levels)
            return np.asarray(clipped.round() if self.reach > 100 else clipped, np.float32)
        nearest = np.abs(x[:, None] - self.levels).argmin(axis=1)
        snapped = np.take_along_axis(self.levels, nearest, axis=0)
        for _, kinds, span in self.schema.spans:
            if kinds:
                snapped[:, span] = np.eye(len(kinds))[x[:, span].argmax(axis=1)]
        return snapped

    def abstract(self, seed: bytes, count: int, cells: int = 7) -> Array:
        """Random rows, or images of random blocks of colour."""
        channels, *sides = self.schema.shape
        drawn = keystream.uniforms(seed, (count, channels, *[cells] * len(sides)))
        for axis, side in enumerate(sides, 2):
            drawn = drawn.take(np.arange(side) * cells // side, axis)
        return self.at(drawn)

    def columns(self, seed: bytes, share: float) -> Array:
        """Flags about this share of a table's columns, and at least one."""
        ranks = keystream.uniforms(seed, self.schema.shape)
        for _, _, span in self.schema.spans:
            ranks[span] = ranks[span.start]
        return np.asarray(ranks <= np.quantile(np.unique(ranks), share))

    def like(self, rows: Examples, labels: Array, seed: bytes, *, blend: int = 1) -> Array:
        """Inputs of these classes. A table's row is nobody's: each value has another source."""
        width = blend if self.is_image else self.schema.shape[0]
        drawn = keystream.uniforms(seed, (len(labels), width))
        sources = np.empty(drawn.shape, np.int64)
        for label in np.unique(labels):
            own, wanted = np.flatnonzero(rows.y == label), labels == label
            order = own[np.argsort(keystream.uniforms(seed, own.shape), kind="stable")]
            places = (drawn[wanted] * len(own)).astype(np.int64)
            # Whole images come without repeats, as far as they last.
            sources[wanted] = order[
                places if width > 1 else np.arange(len(places))[:, None] % len(own)
            ]
        if self.is_image:
            return self.valid(np.nan_to_num(rows.x[sources].mean(axis=1, dtype=np.float32)))
        for _, _, span in self.schema.spans:
            sources[:, span] = sources[:, span.start, None]
        x = rows.x[sources, np.arange(width)]
        return self.valid(np.where(np.isnan(x), np.median(self.levels, axis=0), x))
