"""SGD and Adam through torch's functions. Its classes load the compiler, which takes seconds."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from silomark.study.settings import TrainingSettings


class Optimizer:
    def __init__(
        self, trained: Iterable[torch.Tensor], settings: TrainingSettings, rate: float
    ) -> None:
        self._trained, self._settings, self._rate = list(trained), settings, rate
        self._states: dict[torch.Tensor, list[Any]] = defaultdict(list)
        self._forget_gradients()

    def _forget_gradients(self) -> None:
        for tensor in self._trained:
            tensor.grad = None

    def _state(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        if not self._states[tensor]:
            moments = [torch.zeros_like(tensor) for _ in range(1 + self._is_adam)]
            self._states[tensor] = [*moments, torch.zeros((), device=tensor.device)]
        return self._states[tensor]

    @property
    def _is_adam(self) -> bool:
        return self._settings.optimizer == "adam"

    @torch.no_grad()
    def step(self) -> None:
        """Follow the gradients, and clear them."""
        gradients = {tensor: tensor.grad for tensor in self._trained if tensor.grad is not None}
        if not gradients:
            return
        tensors, slopes = list(gradients), list(gradients.values())
        means: list[Any] = [self._state(tensor)[0] for tensor in tensors]
        shared: dict[str, Any] = {"lr": self._rate, "weight_decay": 0, "maximize": False}
        momentum = self._settings.momentum
        if self._is_adam:
            squares, steps = ([self._state(tensor)[n] for tensor in tensors] for n in (1, 2))
            shared |= {"beta1": momentum, "beta2": 0.999, "eps": 1e-8, "amsgrad": False}
            adam(tensors, slopes, means, squares, [], steps, fused=True, **shared)
        else:
            shared |= {"momentum": momentum, "dampening": 0, "nesterov": False}
            sgd(tensors, slopes, means, foreach=True, **shared)
        self._forget_gradients()
