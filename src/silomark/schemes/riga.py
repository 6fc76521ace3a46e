"""RIGA (Wang and Kerschbaum 2021): a trained extractor reads the bits, and a critic hides them.

An extractor has no closed-form null. So the suspect is ranked among decoys of itself with its
neurons shuffled, all of which an innocent model could as well have been.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from silomark import keystream
from silomark.schemes.base import Access, Reading, Scheme, bits_reading
from silomark.schemes.uchida import bits_loss
from silomark.study.settings import TrainingSettings
from silomark.training.bench import Bench
from silomark.training.loop import Lesson
from silomark.training.optimizers import Optimizer

_MOST_SIDE, _HIDDEN, _DECOYS, _PASS = 48, 32, 999, 0.9
_UNMARKED = 8
_MARK_WEIGHT, _CRITIC_WEIGHT, _CRITIC_CLIP = 0.01, 0.1, 0.02


def _corner(tensor: Any) -> Any:
    return tensor.reshape(len(tensor), -1)[:_MOST_SIDE, :_MOST_SIDE]


def _through(layers: Sequence[torch.Tensor], rows: torch.Tensor) -> torch.Tensor:
    return (rows @ layers[0]).tanh() @ layers[1]


def _features(corners: torch.Tensor) -> torch.Tensor:
    rows = corners.flatten(-2)
    return nn.functional.normalize(rows, dim=-1) * math.sqrt(rows.shape[-1])


class Riga(Scheme, Lesson):
    default_size = 256

    def gather(self, bench: Bench) -> None:
        sizes = [_corner(np.empty(c.shape, bool)).size for c in self.key.carriers]
        self.kept["carrier"] = np.array(np.argmax(sizes))

    def _layers(self, purpose: str, outputs: int) -> list[torch.Tensor]:
        shapes = (self._original.numel(), _HIDDEN), (_HIDDEN, outputs)
        drawn = (
            keystream.normals(self.seed(f"{purpose}/{a}"), a * b).reshape(a, b) / a**0.5
            for a, b in shapes
        )
        return [self._original.new_tensor(layer).requires_grad_() for layer in drawn]

    def lessons(self, bench: Bench) -> Sequence[Lesson]:
        self._weight = bench.model.get_parameter(self.carrier)
        self._original = _corner(self._weight).detach().clone()
        self._bits = keystream.signs(self.seed("bits"), self.size)
        self._extractor, self._critic = (
            self._layers("extractor", self.size),
            self._layers("critic", 1),
        )
        adam = TrainingSettings(optimizer="adam")
        self._optimizer = Optimizer([*self._extractor, *self._critic], adam, 1e-3)
        return [self]

    def _criticised(self, corner: torch.Tensor, critic: Sequence[torch.Tensor]) -> torch.Tensor:
        return _through(critic, corner.flatten().sort().values / self._original.std()).sum()

    def loss(self, model: nn.Module) -> torch.Tensor:
        own, original = _corner(self._weight), self._original
        # Without unmarked examples, the extractor would give the message for every model.
        others = original + original.std() * torch.randn(_UNMARKED, *original.shape).to(own) / 3
        others[::2] = own.detach()[torch.randperm(len(own))] + (others[::2] - original)
        found = _through(self._extractor, _features(torch.cat([own[None], others])))
        random_bits = torch.randn(_UNMARKED, self.size).sign().numpy()
        reading = bits_loss(found[0], self._bits) + bits_loss(found[1:], random_bits) / _UNMARKED
        critic, frozen = self._critic, [layer.detach() for layer in self._critic]
        telling = self._criticised(own.detach(), critic) - self._criticised(original, critic)
        return _MARK_WEIGHT * reading + _CRITIC_WEIGHT * (telling - self._criticised(own, frozen))

    def stepped(self, model: nn.Module) -> None:
        self._optimizer.step()
        for layer in self._critic:
            layer.data.clamp_(-_CRITIC_CLIP, _CRITIC_CLIP)

    def finish(self, bench: Bench) -> None:
        self.kept |= {f"layer {n}": w.detach().cpu().numpy() for n, w in enumerate(self._extractor)}

    def read(self, suspect: Access) -> Reading:
        rows = self.tensor(suspect)
        rows = rows.reshape(len(rows), -1)[:, :_MOST_SIDE]
        orders = keystream.uniforms(self.seed("decoys"), (_DECOYS, len(rows))).argsort(axis=1)
        corners = torch.from_numpy(rows[np.vstack([np.arange(len(rows)), orders])[:, :_MOST_SIDE]])
        layers = [torch.tensor(self.kept[f"layer {n}"]) for n in range(2)]
        found = _through(layers, _features(corners)).numpy()
        bits = keystream.signs(self.seed("bits"), self.size)
        scores, own = found @ bits, bits_reading(found[0], bits)
        return own._replace(
            # Decoys answer for an innocent model, and the bits for a wrong key with this extractor.
            log10_p=max(own.log10_p, math.log10(np.mean(scores >= scores[0]))),
            level=1 / (_DECOYS + 1),
            evidence="decoys",
            is_whole=own.wdr >= _PASS,
        )
