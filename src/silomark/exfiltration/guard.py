"""Restrains what training code can put into a site's update. A dishonest site can switch it off."""

import math
from dataclasses import dataclass, field

import numpy as np

from silomark.errors import ModelError, RangeError
from silomark.exfiltration.scrubbing import with_random_signs, without_low_bits
from silomark.models.layout import Layout, Role
from silomark.models.weights import Weights, is_real
from silomark.study.settings import GuardSettings

_FLIPPED_SHARE = 0.2


@dataclass(repr=False)
class Guard:
    settings: GuardSettings
    layout: Layout
    bounded: list[int] = field(default_factory=list)
    """The rounds in which the change was too long, and was shortened."""

    def __call__(self, received: Weights, trained: Weights, round_number: int) -> Weights:
        """Exactly the agreed tensors, with their change bounded and rounded."""
        changes, squares = {}, {}
        for tensor in self.layout.tensors:
            name = tensor.name
            if name not in trained or trained[name].shape != tensor.shape:
                raise ModelError(f"Training removed or reshaped '{name}'. Check the model's code.")
            if is_real(tensor.dtype):
                changes[name] = np.asarray(trained[name] - received[name])
                squares[name] = float(np.vdot(changes[name], changes[name]))
        weights = [t.name for t in self.layout.tensors if t.role != Role.BUFFER]
        length = math.sqrt(sum(squares[name] for name in weights))
        if not length < self.layout.weight_limit / 2:
            try:
                self.layout.check(trained)
            except RangeError:
                return {}  # Training diverged. Shortening that would hide it.
        own = math.sqrt(sum(float(np.vdot(received[n], received[n])) for n in weights))
        factor = min(1.0, self.settings.max_change * max(1.0, own) / (length or 1))
        if factor < 1:
            self.bounded.append(round_number)
        factors = dict.fromkeys(changes, 1.0) | dict.fromkeys(weights, factor)
        for name, change in changes.items():
            if 0 < (size := factors[name] * math.sqrt(squares[name] / change.size)) < math.inf:
                # A power of two, so that a little noise in the received copy leaves it the same.
                step = 2.0 ** max(-100, math.frexp(size)[1] - self.settings.bits)
                change *= factors[name] / step
                np.rint(change, out=change)
                change *= step
            change += received[name]
        if self.settings.sanitize == "signs":
            return with_random_signs(changes, _FLIPPED_SHARE)
        return without_low_bits(changes) if self.settings.sanitize == "low-bits" else changes
