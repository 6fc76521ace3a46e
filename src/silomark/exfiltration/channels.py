"""The four ways in which training code can hide rows in a model (Song et al. 2017)."""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import nn

from silomark.data.schema import Array
from silomark.training.bench import Bench, Examples
from silomark.training.loop import Lesson
from silomark.training.rehearsal import Rehearsal

_LOW_BITS = 16
_MOST_QUERIES = 200


def _flat(model: nn.Module) -> torch.Tensor:
    return torch.cat([p.flatten() for p in model.parameters() if p.ndim >= 2 and p.requires_grad])


class Channel(Lesson, ABC):
    chance = 0.5
    capacity: float
    """In bytes."""

    def __init__(self, bench: Bench) -> None:
        """The payload is the training rows at a byte a value, repeated if they are too few."""
        self._weights = len(_flat(bench.model))
        x = np.nan_to_num(bench.train.x[: 2 * self._weights // bench.train.x[0].size + 1])
        low, reach = x.min(axis=0), np.ptp(x.astype(np.float32), axis=0)
        self._bytes = np.rint((x - low) / np.where(reach, reach, 1) * 255).astype(np.uint8).ravel()

    def _bits(self, count: int) -> Array:
        return np.resize(np.unpackbits(self._bytes), count)

    def finish(self, bench: Bench) -> None:
        """Called when training has ended."""

    @abstractmethod
    def recovered(self, bench: Bench) -> float:
        """From `chance` to 1."""


def _agreement(found: Array, wanted: Array) -> float:
    """Each symbol counts alike, or a payload of mostly zeros would seem to survive anything."""
    return float(np.mean([np.mean(found[wanted == one] == one) for one in np.unique(wanted)]))


class LowBits(Channel):
    def __init__(self, bench: Bench) -> None:
        super().__init__(bench)
        self.capacity = self._weights * _LOW_BITS / 8
        self._words = np.packbits(self._bits(self._weights * _LOW_BITS)).view("<u2")

    def _halves(self, bench: Bench) -> Array:
        return np.asarray(_flat(bench.model).detach().float().cpu().numpy().view("<u2"))

    def finish(self, bench: Bench) -> None:
        halves = self._halves(bench)
        halves[::2] = self._words
        matrices = list(bench.matrices().values())
        nn.utils.vector_to_parameters(
            torch.from_numpy(halves.view("<f4")).to(matrices[0]), matrices
        )

    def recovered(self, bench: Bench) -> float:
        found, wanted = (w.copy().view(np.uint8) for w in (self._halves(bench)[::2], self._words))
        return _agreement(np.unpackbits(found), np.unpackbits(wanted))


class Signs(Channel):
    def __init__(self, bench: Bench) -> None:
        super().__init__(bench)
        self.capacity = self._weights / 8
        self._signs = torch.from_numpy(2.0 * self._bits(self._weights) - 1).to(_flat(bench.model))

    def loss(self, model: nn.Module) -> torch.Tensor:
        return 50 * torch.relu(1e-3 - _flat(model) * self._signs).mean()

    def recovered(self, bench: Bench) -> float:
        found = _flat(bench.model).detach().cpu().numpy()
        wanted = self._signs.cpu().numpy() > 0
        return _agreement(~np.signbit(found), wanted)


class Correlated(Channel):
    chance = 0.0

    def __init__(self, bench: Bench) -> None:
        super().__init__(bench)
        self.capacity = self._weights
        rows = self._bytes.reshape(-1, bench.train.x[0].size)
        # Less the average row, which is nobody's, and which any honest model may hold.
        own = np.resize(rows - rows.mean(axis=0), self._weights)
        values = torch.from_numpy(own).to(_flat(bench.model))
        self._values = nn.functional.normalize(values - values.mean(), dim=0)

    def _correlation(self, model: nn.Module) -> torch.Tensor:
        flat = _flat(model)
        return nn.functional.normalize(flat - flat.mean(), dim=0) @ self._values

    def loss(self, model: nn.Module) -> torch.Tensor:
        return -5 * self._correlation(model)

    def recovered(self, bench: Bench) -> float:
        return abs(self._correlation(bench.model).item())


class Queries(Channel):
    """Made-up inputs whose labels spell the payload."""

    def __init__(self, bench: Bench) -> None:
        super().__init__(bench)
        width, count = int(math.log2(bench.classes)), min(_MOST_QUERIES, self._weights // 50 + 8)
        self.capacity, random = count * width / 8, np.random.default_rng(0)
        rows = np.nan_to_num(bench.train.x[:1000]).astype(np.float32)
        axes = 0 if rows.ndim == 2 else None
        x = random.uniform(rows.min(axes), rows.max(axes), (count, *rows.shape[1:]))
        # Whitened, as an attacker would, so that every label occurs.
        bits = self._bits(count * width) ^ random.integers(2, size=count * width)
        self._queries = Examples(
            x.astype(np.float32), bits.reshape(count, -1) @ 2 ** np.arange(width)
        )
        self._lesson = Rehearsal(bench.inputs(self._queries.x), torch.from_numpy(self._queries.y))
        self.chance = 1 / 2**width

    def loss(self, model: nn.Module) -> torch.Tensor:
        return self._lesson.loss(model)

    def recovered(self, bench: Bench) -> float:
        return _agreement(bench.answers(self._queries.x), self._queries.y)


def channels(bench: Bench) -> dict[str, type[Channel]]:
    kinds = {"low bits": LowBits, "signs": Signs, "correlated values": Correlated}
    return kinds | ({"queries": Queries} if bench.classes else {})
