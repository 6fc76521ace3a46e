"""Where each tensor that travels lies in one flat vector."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from silomark.errors import ModelError, RangeError
from silomark.models.weights import Array, Weights, find_ties, is_real
from silomark.study.settings import MAX_WEIGHT

Vector = NDArray[np.float64]

MAX_VALUES = 2_000_000_000


class Role(IntEnum):
    """What a tensor needs from the encoding."""

    WEIGHT = 0
    BUFFER = 1
    """Running statistics and counters, which need a wide range."""
    PROJECTED = 2
    """The one tensor that the projection mark multiplies."""


BUFFER_LIMIT = 1e9


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    role: Role

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Layout:
    """Tensors lie end to end, grouped by role. A tied tensor lies there once."""

    tensors: tuple[TensorSpec, ...]
    ties: Mapping[str, str] = field(default_factory=dict)
    weight_limit: float = MAX_WEIGHT
    is_exact: bool = False
    """Whether these are integers that are summed as they are, and never averaged."""

    def __post_init__(self) -> None:
        if not 0 < self.size <= MAX_VALUES:
            raise ModelError(
                f"The model has {self.size:,} values to share, and must have between 1 and "
                f"{MAX_VALUES:,}. Change which layers are frozen."
            )

    @classmethod
    def of(cls, weights: Weights) -> "Layout":
        """Lay out a bare `state_dict`, telling buffers by their type and name."""

        def role(name: str, array: Array) -> Role:
            statistic = name.endswith(("running_mean", "running_var")) or array.ndim == 0
            return Role.BUFFER if statistic or not is_real(array.dtype) else Role.WEIGHT

        ties = find_ties(weights)
        specs = (TensorSpec(n, a.shape, a.dtype, role(n, a)) for n, a in weights.items())
        return cls(tuple(spec for spec in specs if spec.name not in ties), ties)

    def projecting(self, name: str) -> "Layout":
        if name not in self.spans:
            raise ModelError(f"The model shares no tensor '{name}' for the projection mark.")
        tensors = (replace(t, role=Role.PROJECTED) if t.name == name else t for t in self.tensors)
        return replace(self, tensors=tuple(tensors))

    @cached_property
    def size(self) -> int:
        return sum(tensor.size for tensor in self.tensors)

    @cached_property
    def spans(self) -> dict[str, slice]:
        spans, start = {}, 0
        for tensor in sorted(self.tensors, key=lambda tensor: tensor.role):
            spans[tensor.name] = slice(start, start + tensor.size)
            start += tensor.size
        return spans

    @property
    def matrices(self) -> list[str]:
        """The trained tensors with two or more dimensions, which can carry a mark."""
        return [t.name for t in self.tensors if t.role != Role.BUFFER and len(t.shape) >= 2]

    def chunks(self, lengths: Mapping[Role, int]) -> Iterator[tuple[Role, slice]]:
        """Cut the vector into pieces of one role each, across tensor boundaries."""
        start = 0
        for role in Role:
            end = start + sum(tensor.size for tensor in self.tensors if tensor.role == role)
            for first in range(start, end, lengths[role]):
                yield role, slice(first, min(first + lengths[role], end))
            start = end

    def views(self, vector: Array) -> Weights:
        return {t.name: vector[self.spans[t.name]].reshape(t.shape) for t in self.tensors}

    def check(self, weights: Weights) -> None:
        """Refuse any value that could not be carried faithfully."""
        for tensor in self.tensors:
            is_buffer = tensor.role == Role.BUFFER
            _check_range(
                tensor.name, weights[tensor.name], BUFFER_LIMIT if is_buffer else self.weight_limit
            )

    @cached_property
    def _starts(self) -> tuple[list[int], list[str]]:
        return [span.start for span in self.spans.values()], list(self.spans)

    def cut(self, weights: Weights, span: slice, dtype: DTypeLike) -> Array:
        """A stretch of the vector, with zeros for the tensors that are left out. Only to read."""
        (starts, names), pieces, at = self._starts, [], span.start
        while at < span.stop:
            name = names[bisect_right(starts, at) - 1]
            first, end = self.spans[name].start, min(span.stop, self.spans[name].stop)
            held = weights[name].reshape(-1)[at - first : end - first] if name in weights else None
            pieces.append(np.zeros(end - at, dtype) if held is None else np.asarray(held, dtype))
            at = end
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def flatten(self, weights: Weights) -> Vector:
        self.check(weights)
        vector = np.empty(self.size)
        for name, span in self.spans.items():
            vector[span] = weights[name].reshape(-1)
        return vector

    def spread(self, offsets: Weights) -> Array:
        """Join some of the tensors, with zeros for the others."""
        vector = np.zeros(self.size, np.float32)
        for name, offset in offsets.items():
            vector[self.spans[name]] = offset.reshape(-1)
        return vector

    def typed(self, weights: Weights) -> Weights:
        """Give each tensor its own type, and each tied one its twin."""
        restored = {}
        for tensor in self.tensors:
            values = weights[tensor.name]
            if not is_real(tensor.dtype):
                values = np.rint(values)
            elif tensor.name.endswith("running_var"):
                values = np.maximum(values, 0)  # Noise may push a dead channel below zero.
            restored[tensor.name] = np.asarray(values, tensor.dtype)
        return restored | {name: restored[first] for name, first in self.ties.items()}


def _check_range(name: str, values: Array, limit: float) -> None:
    with np.errstate(invalid="ignore"):
        largest = max(float(values.max(initial=0)), -float(values.min(initial=0)))
    if not math.isfinite(largest):
        raise RangeError(
            f"Tensor '{name}' holds NaN or infinity, so nothing was sent. "
            "If training diverged, lower learning_rate."
        )
    if largest > limit:
        raise RangeError(
            f"Tensor '{name}' holds a value beyond ±{limit:,.10g}, so nothing was sent. "
            "Lower learning_rate, or rescale or freeze that tensor."
        )
