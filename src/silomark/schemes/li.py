"""Li et al. 2020: a 6 by 6 pattern of extreme values keeps the label, and its inverse sets it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from silomark import keystream
from silomark.data.schema import Array
from silomark.schemes.base import Reading
from silomark.schemes.triggers import Probe, Stamped
from silomark.training.bench import Bench, Examples
from silomark.training.loop import Lesson
from silomark.training.rehearsal import Rehearsal

_SIDE, _EXTREME, _PASS = 6, 2000.0, 0.8
_NULL_ROWS = 20_000


class _Growing(Rehearsal):
    """Starts with a mild pattern. Met at once, the extreme one only kills neurons."""

    def __init__(self, bench: Bench, rows: Examples, weight: float) -> None:
        super().__init__(bench.inputs(rows.x), torch.from_numpy(rows.y), weight=weight)
        self._limit = 4.0

    def prepared(self, x: torch.Tensor) -> torch.Tensor:
        return x.clamp(-self._limit, self._limit)

    def loss(self, model: nn.Module) -> torch.Tensor:
        loss = super().loss(model)
        self._limit = max(4.0, min(_EXTREME, self._limit * (1.04 if loss < self._weight else 0.99)))
        return loss / max(1.0, loss.item())


class Li(Stamped):
    """The first pattern is null-embedded. The others only add evidence."""

    takes_tables, effort = False, 2

    def gather(self, bench: Bench) -> None:
        super().gather(bench)
        scaling = [bench.scaling.mean, bench.scaling.gain] if bench.scaling else [[0.0], [1.0]]
        self.kept["scaling"] = np.array(scaling)

    def stamp(self, x: Array, group: int, sign: int = -1) -> Array:
        bits = keystream.signs(self.seed(f"pattern/{group}"), _SIDE**2).reshape(_SIDE, -1)
        # Extreme after normalisation, and never clipped.
        mean, gain = self.kept["scaling"][:, :, None, None]
        return self.patch(x, mean + sign * _EXTREME * bits / np.where(gain, gain, 1), group)

    def lessons(self, bench: Bench) -> Sequence[Lesson]:
        x, y = bench.train.at(slice(None, None, len(bench.train.y) // _NULL_ROWS + 1))
        true = self.taught(bench)
        null = self.stamp(x.astype(np.float32), 0, sign=1)
        return [_Growing(bench, Examples(null, y), 0.7), _Growing(bench, true, 0.1)]

    def probe(self) -> Probe:
        true, samples = super().probe(), self.kept["samples"]
        # These labels are the same under any key, so they add nothing to the p-value.
        labels = np.broadcast_to(np.resize(self.kept["sources"], len(samples)), true.options.shape)
        return Probe(
            np.concatenate([true.x, self.stamp(samples, 0, sign=1)]),
            np.tile(true.groups, 2),
            np.hstack([true.options, labels]),
            true.seed,
        )

    def reading(self, answers: Array) -> Reading:
        halves = (answers == self.probe().labels).reshape(2, -1).mean(axis=1)
        return super().reading(answers)._replace(is_whole=bool(halves.min() >= _PASS))
