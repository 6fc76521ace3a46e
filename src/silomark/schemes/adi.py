"""Adi et al. 2018: abstract inputs, each with its own random label. The commitment covers both."""

import numpy as np

from silomark.schemes.triggers import Probe, Triggers


class Adi(Triggers):
    def probe(self) -> Probe:
        options = np.repeat(np.arange(self.classes)[:, None], self.size, axis=1)
        x = self.space.abstract(self.seed("triggers"), self.size)
        return Probe(x, np.arange(self.size), options, self.seed("labels"))
