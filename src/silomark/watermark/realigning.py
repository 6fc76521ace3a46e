"""Undoes permuted and rescaled neurons by matching them to a reference.

It needs no graph. A tensor's rows are matched once its columns are roughly in order, and its
columns take their order from the rows of some other tensor (Ainsworth et al. 2023, weight
matching). The reference must be independent of the key: matched to a marked one, an innocent
model would be pulled towards the mark.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment

from silomark.models.weights import Array, Weights
from silomark.watermark.views import usable

MAX_NEURONS = 4096
_BALANCING_STEPS = 20
_ALTERNATIONS = 10
_PASSES = 4
_FEWEST_INPUTS_TO_TELL_A_SIGN = 64


@dataclass(frozen=True, repr=False)
class Alignment:
    rows: Array
    columns: Array
    """The order of equal groups of columns: a flattened channel is many columns."""
    fit: float
    """The matched rows' mean cosine, as a multiple of the best that chance offers."""

    def reorder(self, tensor: Array) -> Array:
        grouped = tensor.reshape(len(self.rows), len(self.columns), -1)
        return grouped[self.rows][:, self.columns].reshape(tensor.shape)


def realign(weights: Weights, reference: Weights) -> tuple[Weights, dict[str, Alignment]]:
    """Return the tensors in the reference's order and scale, and how each was reordered."""
    suspects = {name: _balanced(tensor)[0] for name, tensor in weights.items()}
    references = {name: _balanced(reference[name]) for name in weights}
    found = {name: _unmoved(suspects[name], references[name][0]) for name in weights}
    tried: dict[str, set[bytes]] = {name: set() for name in weights}
    for _ in range(_PASSES):
        for name, suspect in suspects.items():
            if found[name].fit > 1.5 or len(suspect) > MAX_NEURONS:
                continue
            width = suspect.shape[1]
            orders = [np.arange(width)] + [
                other.rows
                for other_name, other in found.items()
                if other_name != name and width % len(other.rows) == 0 and _is_moved(other.rows)
            ]
            untried = {o.tobytes(): o for o in orders if o.tobytes() not in tried[name]}
            tried[name] |= untried.keys()
            starts = [_match_rows(suspect, references[name][0], o) for o in untried.values()]
            if starts:
                best = _refined(suspect, references[name][0], max(starts, key=_by_fit))
                found[name] = max(found[name], best, key=_by_fit)
    aligned = {}
    for name, suspect in suspects.items():
        target, scales = references[name]
        ordered = _signed_like(found[name].reorder(suspect), target)
        aligned[name] = (ordered * scales).reshape(weights[name].shape)
    return aligned, found


def _by_fit(alignment: Alignment) -> float:
    return alignment.fit


def _is_moved(order: Array) -> bool:
    return bool((order != np.arange(len(order))).any())


def _balanced(tensor: Array) -> tuple[Array, Array]:
    """Scale rows and columns to equal sizes (Sinkhorn). Returns that, and the scales removed."""
    cube = usable(tensor).reshape(*tensor.shape[:2], -1)
    energy = np.einsum("ijk,ijk->ij", cube, cube).astype(np.float64) / cube.shape[2]
    columns = np.ones(energy.shape[1])
    for _ in range(_BALANCING_STEPS):
        rows = _positive(energy @ (1 / columns) / len(columns))
        columns = _positive((1 / rows) @ energy / len(rows))
    scales = np.sqrt(np.outer(rows, columns))[:, :, None].clip(1e-30).astype(np.float32)
    return cube / scales, scales


def _positive(values: Array) -> Array:
    return np.where(values > 0, values, 1)


def _fit(cosines: Array, reference: Array) -> float:
    chance = math.sqrt(2 * math.log(max(2, len(reference))) / reference[0].size)
    return float(cosines.mean()) / chance


def _cosines(first: Array, second: Array) -> Array:
    """Of row with row. Balanced rows all have the same length."""
    cosines: Array = np.einsum("ijk,ijk->i", first, second) / first[0].size
    return cosines


def _unmoved(suspect: Array, reference: Array) -> Alignment:
    fit = _fit(np.abs(_cosines(suspect, reference)), reference)
    return Alignment(np.arange(len(suspect)), np.arange(suspect.shape[1]), fit)


def _matched(suspect: Array, reference: Array) -> tuple[Array, Array]:
    """For each slice of the reference along the first axis, the suspect's that fits best."""
    size = reference[0].size
    cosines = reference.reshape(-1, size) @ suspect.reshape(-1, size).T / size
    if size >= _FEWEST_INPUTS_TO_TELL_A_SIGN:
        cosines = np.abs(cosines)
    places, order = linear_sum_assignment(cosines, maximize=True)
    return order, cosines[places, order]


def _match_rows(suspect: Array, reference: Array, columns: Array) -> Alignment:
    order, cosines = _matched(
        Alignment(np.arange(len(suspect)), columns, 0).reorder(suspect), reference
    )
    return Alignment(order, columns, _fit(cosines, reference))


def _refined(suspect: Array, reference: Array, alignment: Alignment) -> Alignment:
    """Match columns and rows in turn. Columns that were never moved are the model's inputs."""
    groups = len(alignment.columns)

    def by_column(tensor: Array) -> Array:
        return tensor.reshape(len(tensor), groups, -1).transpose(1, 0, 2)

    for _ in range(_ALTERNATIONS if _is_moved(alignment.columns) else 0):
        columns = _matched(by_column(suspect[alignment.rows]), by_column(reference))[0]
        if np.array_equal(columns, alignment.columns):
            break
        alignment = _match_rows(suspect, reference, columns)
    return alignment


def _signed_like(suspect: Array, reference: Array) -> Array:
    """A BatchNorm can absorb a row's sign."""
    if reference[0].size < _FEWEST_INPUTS_TO_TELL_A_SIGN:
        return suspect
    return np.where(_cosines(suspect, reference)[:, None, None] < 0, -suspect, suspect)
