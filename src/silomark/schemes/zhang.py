"""Zhang et al. 2018: a logo, foreign inputs, or one fixed noise."""

import numpy as np

from silomark import keystream
from silomark.data.schema import Array
from silomark.schemes.triggers import Stamped

_LOGO_CELLS, _NOISE = 5, 0.4


class Content(Stamped):
    def stamp(self, x: Array, group: int) -> Array:
        if not self.space.is_image:
            return self.overwritten(x, group, 0.5)
        cells = keystream.integers(self.seed(f"logo/{group}"), _LOGO_CELLS**2, 2)
        side = max(1, min(x.shape[2:]) // 14)
        logo = np.kron(cells.reshape(_LOGO_CELLS, -1), np.ones((side, side), int))
        return self.patch(x, self.space.levels[logo], group)


class Unrelated(Stamped):
    """The user needs no foreign images: each group is a made-up class, with its own variation."""

    fingerprints = False

    def stamp(self, x: Array, group: int) -> Array:
        prototype = self.space.abstract(self.seed(f"class/{group}"), 1, cells=4)
        return self.space.valid(0.85 * prototype + 0.15 * x)


class Noise(Stamped):
    fingerprints = False

    def stamp(self, x: Array, group: int) -> Array:
        noise = keystream.normals(self.seed(f"noise/{group}"), x[0].size).reshape(x.shape[1:])
        return self.space.valid(x + _NOISE * self.space.reach * noise)
