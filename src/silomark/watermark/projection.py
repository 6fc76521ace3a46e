"""The projection mark of Lansari et al. 2024 (SECRYPT), sections 3.2 and 3.3."""

import math

import numpy as np

from silomark import keystream
from silomark.errors import ModelError
from silomark.models.weights import Array, Weights
from silomark.study.settings import ProjectionSettings
from silomark.watermark.key import OwnerKey
from silomark.watermark.target import AffineMap, ClearModel, Markable
from silomark.watermark.views import usable

# With equation 5's surrogate 0.09x^2 + 0.5x + 0.47 and mu = 1, the gradient of equation 8 is
# 0.18 K K^T w - 0.68 K b + lambda w.
_CURVATURE = 0.18
_PULL = 0.68

TRAINING_MARGIN = 7.5
"""Where descent puts each projection, in standard deviations of an unmarked one."""
_MAX_PRE_EMBEDDING_STEPS = 10_000


class ProjectionMark:
    """The paper's secrets: positions (K_ext), a Gaussian matrix (K_proj) and the bits b."""

    def __init__(self, key: OwnerKey, margin: float = TRAINING_MARGIN) -> None:
        if key.projection is None:
            raise ModelError("This key is for the additive method, not for projection.")
        self.carrier = next(c for c in key.carriers if c.name == key.projection.tensor)
        seed, count, bits = key.seed("mark"), key.projection.positions, key.projection.bits
        ranks = keystream.stream(keystream.derive(seed, "positions"), 8 * self.carrier.size)
        self.positions = np.sort(np.argsort(np.frombuffer(ranks, "<u8"), kind="stable")[:count])
        entries = keystream.normals(keystream.derive(seed, "matrix"), count * bits)
        self.matrix = entries.reshape(count, bits) / np.float64(math.sqrt(count))
        self.bits = keystream.signs(keystream.derive(seed, "bits"), bits).astype(np.float64)
        # The loss sees weights in this unit, so that one learning rate suits every tensor.
        self.unit = self.carrier.scale * margin * _CURVATURE / _PULL

    def project(self, tensor: Array) -> Array:
        """Equation 10."""
        projections: Array = usable(tensor, self.unit).reshape(-1)[self.positions] @ self.matrix
        return projections

    def folded(self, steps: int, rate: float, l2: float) -> AffineMap:
        """Any number of descent steps on the polynomial loss (equation 9), as one map."""
        # Each step acts on each eigenvector of K^T K alone.
        spectrum, vectors = np.linalg.eigh(self.matrix.T @ self.matrix)
        decay = 1 - rate * l2
        contraction = decay - rate * _CURVATURE * spectrum
        mix = (contraction**steps - decay**steps) / spectrum
        pull = rate * _PULL * (1 - contraction**steps) / (1 - contraction)
        return AffineMap(
            positions=self.positions,
            keep=decay**steps,
            basis=self.matrix,
            mix=(vectors * mix) @ vectors.T,
            shift=self.matrix @ (vectors @ (pull * (self.bits @ vectors))) * self.unit,
        )

    def relu_step(self, tensor: Array, rate: float, l2: float) -> AffineMap:
        """One descent step on the exact hinge (equation 4), which has to read the weights."""
        violated = self.bits * self.project(tensor) < 1
        return AffineMap(
            positions=self.positions,
            keep=1 - rate * l2,
            basis=self.matrix,
            mix=np.zeros((len(self.bits),) * 2),
            shift=self.matrix @ (self.bits * violated) * rate * self.unit,
        )


class ProjectionMarker:
    """Embeds before training, and again after each round."""

    def __init__(self, key: OwnerKey, settings: ProjectionSettings, *, strength: float) -> None:
        self._mark = ProjectionMark(key, TRAINING_MARGIN * strength)
        self._settings = settings
        self.tensor = self._mark.carrier.name

    def pre_embed(self, start: Weights) -> Weights:
        """Descend in the clear until every bit matches (section 3.3.1)."""
        model = ClearModel({self.tensor: start[self.tensor].astype(np.float64)})
        for _ in range(_MAX_PRE_EMBEDDING_STEPS):
            self._descend(model, 1)
            if (self._mark.bits * self._mark.project(model.weights[self.tensor]) > 0).all():
                return start | {self.tensor: model.weights[self.tensor]}
        raise ModelError("Pre-embedding did not converge. Raise the projection's learning_rate.")

    def remark(self, model: Markable) -> None:
        self._descend(model, self._settings.steps)

    def _descend(self, model: Markable, steps: int) -> None:
        rate, l2 = self._settings.learning_rate, self._settings.l2
        if self._settings.loss == "polynomial":
            model.transform(self.tensor, self._mark.folded(steps, rate, l2))
            return
        if not isinstance(model, ClearModel):
            raise ModelError('The "relu" loss cannot run on ciphertext. Use "polynomial".')
        for _ in range(steps):
            model.transform(self.tensor, self._mark.relu_step(model.weights[self.tensor], rate, l2))
