"""Ways of looking at a suspect's weights.

One view fails against a thief who knows it, so several are scored. None depends on a key's
secrets, which keeps each score standard normal for an innocent model.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from silomark.models.weights import Array, Weights
from silomark.watermark.key import Carrier

_BLOCK = 1 << 16  # Small enough to stay in the processor's cache.
_CLIP = 3.0
# Outside these, a square would not fit in float32.
_TINY, _HUGE = 1e-15, 1e15

Rows = Callable[[slice], Array]
"""Gives some rows of one tensor, as a float32 matrix."""
View = Callable[[Carrier], Rows]


class Span(NamedTuple):
    """Some rows of a carrier, and where their weights lie among those of all carriers."""

    carrier: Carrier
    rows: slice
    start: int
    length: int


def spans(carriers: Sequence[Carrier], wanted: Container[str]) -> Iterator[Span]:
    start = 0
    for carrier in carriers:
        height, width = carrier.shape[0], carrier.size // carrier.shape[0]
        step = max(1, _BLOCK // width)
        for first in range(0, height if carrier.name in wanted else 0, step):
            last = min(first + step, height)
            yield Span(carrier, slice(first, last), start + first * width, (last - first) * width)
        start += carrier.size


@dataclass(frozen=True, repr=False)
class Views:
    carriers: Sequence[Carrier]
    found: Container[str]
    by_name: dict[str, View]

    @classmethod
    def raw(cls, carriers: Sequence[Carrier], weights: Weights) -> Self:
        return cls(carriers, weights, {"raw": raw(weights)})

    def blocks(self) -> Iterator[tuple[Span, Array]]:
        """Each span, with a row of values for each view."""
        carrier, sources = None, []
        for span in spans(self.carriers, self.found):
            if span.carrier is not carrier:
                carrier = span.carrier
                sources = [view(carrier) for view in self.by_name.values()]
            yield span, np.stack([source(span.rows).reshape(-1) for source in sources])


def usable(values: Array, unit: float = 1.0) -> Array:
    """Zero what is absurd or not a number, so that one poisoned weight cannot spoil a score."""
    with np.errstate(all="ignore"):
        scaled: Array = values.astype(np.float32, order="C").reshape(len(values), -1)
        scaled /= unit
    sizes = np.abs(scaled)
    np.putmask(scaled, ~((sizes > _TINY) & (sizes < _HUGE)), 0)
    return scaled


def raw(weights: Weights) -> View:
    return lambda carrier: lambda rows: usable(weights[carrier.name][rows], carrier.scale)


def clipped(view: View) -> View:
    """Each tensor in units of its typical weight, so that huge ones cannot drown the rest."""

    def of(carrier: Carrier) -> Rows:
        source = view(carrier)
        sizes = np.abs(source(slice(None, None, max(1, carrier.size // _BLOCK))))
        typical = 1.5 * float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0
        return lambda rows: np.clip(source(rows) / typical, -_CLIP, _CLIP)

    return of


def levelled(view: View) -> View:
    """Each neuron in units of its own size, which undoes a BatchNorm that was folded in."""

    def of(carrier: Carrier) -> Rows:
        source = view(carrier)

        def rows_of(rows: slice) -> Array:
            block = source(rows)
            sizes = np.sqrt(_row_products(block, block) / block.shape[1])
            return np.asarray(np.clip(block / np.maximum(sizes, _TINY), -_CLIP, _CLIP))

        return rows_of

    return of


def residual(weights: Weights, reference: Weights) -> View:
    """What is left when each neuron's share of the reference is taken out."""

    def of(carrier: Carrier) -> Rows:
        suspect, start = raw(weights)(carrier), raw(reference)(carrier)

        def rows_of(rows: slice) -> Array:
            block = suspect(rows)
            base = start(rows) * (block != 0)  # A pruned weight says nothing.
            share = _row_products(block, base) / np.maximum(_row_products(base, base), _TINY)
            return usable(block - share * base)

        return rows_of

    return of


def masked(view: View, masks: Weights) -> View:
    def of(carrier: Carrier) -> Rows:
        source, mask = view(carrier), masks[carrier.name].reshape(carrier.shape[0], -1)
        return lambda rows: source(rows) * mask[rows]

    return of


def _row_products(first: Array, second: Array) -> Array:
    products: Array = np.einsum("ij,ij->i", first, second)[:, None]
    return products
