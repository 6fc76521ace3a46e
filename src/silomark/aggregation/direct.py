"""Modes in which a site sends its part in one go, and the coordinator adds it up as it comes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import chain
from typing import Protocol

from silomark.aggregation.base import Gathering, Spoilt, Steps, Sum, Turn
from silomark.models.layout import Layout
from silomark.models.weights import Weights


class RunningSum(Sum, Protocol):
    def include(self, frames: Iterator[bytes]) -> None:
        """Take one upload's frames from the stream, and add them."""


class DirectSite(ABC):
    @abstractmethod
    def seal(self, weights: Weights, layout: Layout, share: float = 1.0) -> Iterator[bytes]:
        """Check the tensors now, and return frames that carry `share` times their values."""

    def contribute(self, turn: Turn) -> Steps:
        yield chain.from_iterable(self.seal(*part) for part in turn.shared())


class DirectCoordinator(ABC):
    @abstractmethod
    def new_sum(self, layout: Layout) -> RunningSum: ...

    def gather(self, gathering: Gathering) -> list[RunningSum]:
        sums, attempt = [self.new_sum(layout) for layout in gathering.layouts], gathering.attempt

        def include(_: str, reply: Iterator[bytes]) -> None:
            for total in sums:
                total.include(reply)

        # Each upload is weighted for these very sites, so without one of them all go again.
        if len(gathering.ask(attempt.sites, lambda _: [attempt.frame()], include)) < len(
            attempt.sites
        ):
            raise Spoilt
        gathering.fix(attempt.sites)
        return sums
