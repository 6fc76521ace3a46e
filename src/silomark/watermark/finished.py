"""Marks a model that no training will repair, so with as little change as serves."""

import math

import numpy as np

from silomark.models.weights import Weights, find_ties
from silomark.watermark.additive import AdditiveMark
from silomark.watermark.key import OwnerKey
from silomark.watermark.pattern import LANES
from silomark.watermark.projection import ProjectionMark
from silomark.watermark.target import ClearModel, Markable

_PASSES = 12


def mark_blind(model: Markable, key: OwnerKey, strength: float) -> None:
    """Mark a model that may be encrypted."""
    if key.method == "projection":
        mark = ProjectionMark(key, margin=strength)
        model.transform(mark.carrier.name, mark.folded(steps=200, rate=3.0, l2=0.0))
        return
    # In each lane's standard deviations. At 4.5 a lane that starts out wrong still ends up right.
    margin = strength * min(4.5, max(0.9, math.sqrt(key.size) / 80))
    model.add(AdditiveMark(key).offsets(margin * math.sqrt(LANES / key.size)))


def mark_clear(weights: Weights, key: OwnerKey, strength: float) -> Weights:
    """Return a marked copy, with types and ties kept."""
    carried = {carrier.name: weights[carrier.name] for carrier in key.carriers}
    if key.method == "projection":
        marked = {name: array.copy() for name, array in carried.items()}
        mark_blind(ClearModel(marked), key, strength)
    else:
        marked = _fill_lanes(carried, key, strength)
    # A tie may be found in either direction, depending on the order of the tensors.
    ties = find_ties(carried | weights)
    return weights | marked | {n: marked[first] for n, first in ties.items() if first in marked}


def _fill_lanes(weights: Weights, key: OwnerKey, strength: float) -> Weights:
    """Add to each lane only what it lacks of a margin."""
    mark = AdditiveMark(key)
    margin = strength * min(3.0, max(0.5, math.sqrt(key.size) / 200))
    energies = mark.pattern.energies(weights)
    amplitudes, marked = np.zeros(LANES), weights
    # Rounding to half precision swallows part of a small change, so measure and top up.
    for _ in range(_PASSES):
        found = mark.pattern.correlate(marked)
        goal = margin * (found.norm or math.sqrt(key.size)) / math.sqrt(LANES)
        lacking = np.maximum(0, goal - found.lanes * mark.bits)
        if lacking.max() < goal / 5:
            break
        amplitudes += lacking / energies
        marked = {name: array.copy() for name, array in weights.items()}
        ClearModel(marked).add(mark.offsets(amplitudes))
    return marked


def relative_change(before: Weights, after: Weights, key: OwnerKey) -> float:
    """The length of the change to the carriers, as a share of their own length."""
    moved = whole = 0.0
    for carrier in key.carriers:
        old, new = (w[carrier.name].astype(np.float32) for w in (before, after))
        moved += (float(np.linalg.norm(new - old)) / carrier.scale) ** 2
        whole += carrier.size
    return math.sqrt(moved / whole)
