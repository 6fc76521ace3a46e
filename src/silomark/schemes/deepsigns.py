"""DeepSigns (Rouhani et al. 2019): the bits lie in classes' mean activations of a hidden layer."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from silomark import keystream
from silomark.data.schema import Array
from silomark.errors import ModelError
from silomark.schemes.base import Access, Reading, Scheme, bits_reading
from silomark.schemes.space import Space
from silomark.schemes.uchida import bits_loss
from silomark.training.bench import Bench
from silomark.training.loop import Lesson, forward, set_to_train

_SAMPLES, _BATCH, _MOST_CLASSES = 24, 8, 4
_WEIGHT, _CENTRE_RATE = 0.01, 2.0


class DeepSigns(Scheme, Lesson):
    default_size = 64

    def gather(self, bench: Bench) -> None:
        if not self.classes:
            raise ModelError("DeepSigns needs classes, and this is a regression. Use 'additive'.")
        labels = np.unique(bench.train.y)[:_MOST_CLASSES]
        space = Space.of(self.schema, bench.train.x)
        samples = space.like(bench.train, np.repeat(labels, _SAMPLES), self.seed("samples"))
        self.kept |= {"labels": labels, "samples": samples}

    def _means(self, bench: Bench) -> Array:
        """From the key's samples, never from stored centres."""
        with bench.hidden() as seen:
            bench.outputs(self.kept["samples"])
        hidden = torch.cat(seen).float().cpu().numpy()
        return np.asarray(hidden.reshape(len(self.kept["labels"]), _SAMPLES, -1).mean(axis=1))

    def _secrets(self, classes: int, width: int) -> tuple[Array, Array]:
        each = -(-self.size // classes)
        matrix = keystream.normals(self.seed("matrix"), width * each).reshape(width, each)
        return matrix, keystream.signs(self.seed("bits"), classes * each).reshape(classes, each)

    def lessons(self, bench: Bench) -> Sequence[Lesson]:
        like, means = next(bench.model.parameters()), self._means(bench)
        matrix, self._bits = self._secrets(*means.shape)
        self._bench, self._matrix = bench, like.new_tensor(matrix)
        self._centres = like.new_tensor(means).requires_grad_()
        self._samples = bench.inputs(self.kept["samples"]).unflatten(0, (len(means), _SAMPLES))
        return [self]

    def loss(self, model: nn.Module) -> torch.Tensor:
        rows = self._samples[:, torch.randperm(_SAMPLES)[:_BATCH]]
        with self._bench.hidden() as seen:
            forward(model.eval(), rows.flatten(0, 1), classifies=True)
        set_to_train(model)
        hidden, centres = seen[0].unflatten(0, rows.shape[:2]), self._centres
        clustering = (hidden - centres[:, None]).square().sum(dim=2).mean(dim=1).sum()
        directions = nn.functional.normalize(centres)
        overlap = (directions @ directions.T).triu(1).sum()
        both = torch.stack([centres, hidden.mean(dim=1)]) @ self._matrix
        return _WEIGHT * torch.stack([clustering, overlap, bits_loss(both, self._bits)]).sum()

    @torch.no_grad()
    def stepped(self, model: nn.Module) -> None:
        if self._centres.grad is not None:
            self._centres -= _CENTRE_RATE * self._centres.grad
        self._centres.grad = None

    def read(self, suspect: Access) -> Reading:
        if suspect.bench is None:
            raise ModelError("This mark lies in the activations, so it needs the model's file.")
        means = self._means(suspect.bench())
        matrix, bits = self._secrets(*means.shape)
        return bits_reading(means @ matrix, bits)
