"""Guo and Potkonjak 2018: a faint pattern on 128 pixels, under which each class maps to another."""

import numpy as np

from silomark import keystream
from silomark.data.schema import Array
from silomark.schemes.triggers import Stamped

_PLACES, _FAINTNESS = 128, 0.35


class Guo(Stamped):
    default_size, rate = 3000, 4e-3
    takes_tables = False

    def stamp(self, x: Array, group: int) -> Array:
        # One pattern serves every class, and a key has as many as its groups need.
        seed = self.seed(f"pattern/{group // len(np.unique(self.kept['sources']))}")
        ranks = keystream.uniforms(keystream.derive(seed, "places"), x.shape[2:])
        chosen = ranks <= np.sort(ranks, None)[min(_PLACES, ranks.size // 2)]
        pattern = chosen * keystream.signs(seed, x[0].size).reshape(x.shape[1:])
        return self.space.valid(x + _FAINTNESS * self.space.reach * pattern)
