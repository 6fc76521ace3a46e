"""The attacks that `compare` runs on every scheme. Most are those of `stress`."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
from pydantic import BaseModel
from scipy import ndimage, stats

from silomark.attacks import anyone
from silomark.attacks.thief import Thief
from silomark.data.schema import Array
from silomark.errors import ModelError
from silomark.schemes import embedding
from silomark.schemes.base import Access, Scheme
from silomark.training.bench import Bench
from silomark.training.learner import Learner

PRUNED = (0.5, 0.7, 0.9)


class Survival(BaseModel):
    marked: bool
    wdr: float
    quality: float


class Rival:
    """A thief with one site's rows, which the owner never trained on."""

    def __init__(self, learner: Learner, bench: Bench, steps: int) -> None:
        self._thief, self._bench = Thief(learner, list(bench.matrices())), bench
        self._steps = embedding.brief_steps(steps) // 2

    def attack(self, marked: Bench, scheme: Scheme) -> dict[str, Survival]:
        thief, stolen = self._thief, marked.weights()
        changed = {
            "8 bits": anyone.quantised(thief, stolen, 8),
            **{f"pruning {share:.0%}": anyone.pruned(thief, stolen, share) for share in PRUNED},
            **{f"fine-tuning at {rate}": thief.tuned(stolen, 3, rate) for rate in (0.001, 0.05)},
            "extraction": anyone.distilled(thief, stolen),
        }
        found = {name: _survival(marked.copy(weights), scheme) for name, weights in changed.items()}
        with suppress(ModelError):  # The thief's rows may be too few for this scheme.
            pirated = self._bench.copy(stolen)
            own = embedding.new_scheme(scheme.key.method, pirated, "The thief", scheme.size)
            found["overwriting"] = _survival(embedding.taught([own], pirated, self._steps), scheme)

        def smoothed(x: Array) -> Array:
            return marked.answers(self._modified(x))

        reading = scheme.read(replace(Access.of(marked), answers=smoothed))
        quality = float(np.mean(smoothed(marked.test.x) == marked.test.y))
        return found | {
            "query modification": Survival(marked=reading.marked, wdr=reading.wdr, quality=quality)
        }

    def _modified(self, x: Array) -> Array:
        """Each query is cut to the thief's own range, and then blurred or jittered."""
        own = np.nan_to_num(self._bench.train.x)
        if x.ndim == 4:
            return np.asarray(
                ndimage.gaussian_filter(x.clip(own.min(), own.max()) * 1.0, (0, 0, 0.7, 0.7))
            )
        noise = self._thief.random.normal(0, 0.2, x.shape) * own.std(axis=0)
        return np.asarray(x.clip(own.min(axis=0), own.max(axis=0)) + noise)


def _survival(bench: Bench, scheme: Scheme) -> Survival:
    reading = scheme.read(Access.of(bench))
    return Survival(marked=reading.marked, wdr=reading.wdr, quality=bench.quality())


def is_detected(marked: Bench, original: Bench, control: Bench) -> bool:
    """Whether some layer's weights are spread unlike those of unmarked training of equal length."""

    def distance(bench: Bench) -> float:
        own, usual = bench.weights(), original.weights()
        gaps = (
            stats.ks_2samp(own[name].ravel(), usual[name].ravel(), method="asymp").statistic
            * (usual[name].size / 2) ** 0.5
            for name in original.matrices()
        )
        return float(max(gaps))

    return distance(marked) > max(1.95, 2 * distance(control))  # 1.95 is the 0.1% level.
