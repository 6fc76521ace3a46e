"""Uchida et al. 2017: one layer's mean filter, times a secret matrix, spells the bits."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from silomark import keystream
from silomark.data.schema import Array
from silomark.schemes.base import Access, Reading, Scheme, bits_reading
from silomark.training.bench import Bench
from silomark.training.loop import Lesson

_WEIGHT = 0.03


def bits_loss(logits: torch.Tensor, bits: Array) -> torch.Tensor:
    return nn.functional.softplus(-logits * logits.new_tensor(bits)).sum()


class Uchida(Scheme, Lesson):
    default_size = 256

    def gather(self, bench: Bench) -> None:
        # The first layer with room for the bits, or else the roomiest.
        widths = [min(c.size // c.shape[0], 3 * self.size // 2) for c in self.key.carriers]
        self.kept["carrier"] = np.array(np.argmax(widths))

    def _secrets(self) -> tuple[Array, Array]:
        carrier = self.key.carriers[int(self.kept["carrier"])]
        width = carrier.size // carrier.shape[0]
        count = min(self.size, -(-2 * width // 3))
        matrix = keystream.normals(self.seed("matrix"), width * count).reshape(width, count)
        return matrix, keystream.signs(self.seed("bits"), count)

    def lessons(self, bench: Bench) -> Sequence[Lesson]:
        matrix, self._bits = self._secrets()
        self._weight = bench.model.get_parameter(self.carrier)
        self._matrix = self._weight.new_tensor(matrix)
        return [self]

    def loss(self, model: nn.Module) -> torch.Tensor:
        return _WEIGHT * bits_loss(self._weight.mean(dim=0).flatten() @ self._matrix, self._bits)

    def read(self, suspect: Access) -> Reading:
        matrix, bits = self._secrets()
        return bits_reading(self.tensor(suspect).mean(axis=0).ravel() @ matrix, bits)
