"""Marks a model that no training will repair, so with as little change as serves."""

import math

import numpy as np

from silomark.models.weights import Array, Weights, find_ties
from silomark.watermark.additive import AdditiveMark
from silomark.watermark.fingerprints import Fingerprints
from silomark.watermark.key import OwnerKey
from silomark.watermark.pattern import LANES, Pattern, zeros
from silomark.watermark.projection import ProjectionMark
from silomark.watermark.shaping import neuron_gains, shaped, size_gains
from silomark.watermark.target import ClearModel, Markable
from silomark.watermark.views import Views

_PASSES = 12


def mark_blind(model: Markable, key: OwnerKey, strength: float) -> None:
    """Mark a model that may be encrypted."""
    if key.method == "projection":
        mark = ProjectionMark(key, margin=strength)
        model.transform(mark.carrier.name, mark.folded(steps=200, rate=3.0, l2=0.0))
        return
    # In each lane's standard deviations. At 4.5 a lane that starts out wrong still ends up right.
    margin = strength * min(4.5, max(0.9, math.sqrt(key.size) / 80))
    additive = AdditiveMark(key)
    amplitude = margin * math.sqrt(LANES / key.size)
    offsets = additive.pattern.add_to(zeros(key.carriers), additive.bits * amplitude)
    model.add(shaped(offsets, size_gains(key)))


def mark_clear(
    weights: Weights, key: OwnerKey, strength: float = 1.0, recipient: str | None = None
) -> Weights:
    """Return a marked copy, with types and ties kept."""
    carried = {carrier.name: weights[carrier.name] for carrier in key.carriers}
    marked, root = carried, math.sqrt(key.size)
    if recipient is not None:
        marked = _without_site_fingerprints(marked, key)
        score = strength * min(30, max(12, root / 8))
        prints, rounds = Fingerprints(key, 1), {site.name: len(site.copies) for site in key.sites}
        is_site = recipient in rounds
        own = prints.fresh(recipient, rounds[recipient]) if is_site else prints.finished(recipient)
        marked = _filled(marked, key, own, None, score)
    if key.projection is not None:
        marked = marked | {key.projection.tensor: marked[key.projection.tensor].copy()}
        mark_blind(ClearModel(marked), key, strength)
    else:
        mark, margin = AdditiveMark(key), strength * min(1.0, max(0.5, root / 200))
        marked = _filled(marked, key, mark.pattern, mark.bits, margin)
    ties = find_ties(carried | weights)  # Carriers first, so that each tie points to one.
    return weights | marked | {n: marked[first] for n, first in ties.items() if first in marked}


def _filled(
    weights: Weights, key: OwnerKey, pattern: Pattern, bits: Array | None, score: float
) -> Weights:
    """Add only what is lacking of a score: in each lane if there are bits, else in the whole."""

    def gathered(lanes: Array) -> Array:
        return lanes if bits is not None else lanes.sum(keepdims=True)

    def offsets(amplitudes: Array | float) -> Weights:
        return shaped(pattern.add_to(zeros(key.carriers), amplitudes), gains)

    sizes = size_gains(key)
    gains = {name: sizes[name] * rows for name, rows in neuron_gains(weights, key).items()}
    signs = np.ones(1) if bits is None else bits
    unit_effect = gathered(pattern.correlate(Views.raw(key.carriers, offsets(1.0))).lanes[0])
    amplitudes, marked = 0 * signs, weights
    # Rounding to half precision swallows part of a small change, so measure and top up.
    for _ in range(_PASSES):
        found = pattern.correlate(Views.raw(key.carriers, marked))
        goal = score * (found.norms[0] or math.sqrt(key.size)) / math.sqrt(len(signs))
        lacking = np.maximum(0, goal - gathered(found.lanes[0]) * signs)
        if lacking.max() < goal / 5:
            break
        amplitudes = amplitudes + lacking / unit_effect
        marked = _plus(weights, offsets(amplitudes * signs))
    return marked


def _plus(weights: Weights, offsets: Weights, factor: float = 1.0) -> Weights:
    return {n: (array + factor * offsets[n]).astype(array.dtype) for n, array in weights.items()}


def _without_site_fingerprints(weights: Weights, key: OwnerKey) -> Weights:
    """A customer's copy is made from some site's, and must not point to that site if it leaks."""
    for site in key.sites:
        rounds = len(site.copies)
        own = Fingerprints(key, rounds).add_to(zeros(key.carriers), site.name, rounds, 1.0)
        held = _product(weights, own, key) / math.sqrt(_product(own, own, key))
        if held > 4 * math.sqrt(_product(weights, weights, key) / key.size):
            weights = _plus(weights, own, -held / math.sqrt(_product(own, own, key)))
    return weights


def _product(first: Weights, second: Weights, key: OwnerKey) -> float:
    """The inner product in the carriers' units."""
    return sum(
        float(np.vdot(*(w[c.name].astype(np.float32, copy=False) for w in (first, second))))
        / c.scale**2
        for c in key.carriers
    )


def relative_change(before: Weights, after: Weights, key: OwnerKey) -> float:
    """The length of the change to the carriers, as a share of their own length."""
    moved = {c.name: after[c.name].astype(np.float32) - before[c.name] for c in key.carriers}
    return math.sqrt(_product(moved, moved, key) / (_product(before, before, key) or key.size))
