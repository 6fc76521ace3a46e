"""The one training loop."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from silomark.data.scaling import Scaling
from silomark.data.schema import Array, Schema
from silomark.errors import StudyError
from silomark.models.building import is_frozen_norm
from silomark.study.settings import TrainingSettings
from silomark.training.holdings import Batch, Holding
from silomark.training.optimizers import Optimizer

_SCORING_VALUES = 1 << 18


def choose_device(setting: str) -> torch.device:
    if setting == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(setting)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise StudyError(f'This machine has no device "{setting}". Use device = "auto".')
    return device


def suited(model: nn.Module, x: torch.Tensor) -> torch.Tensor:
    like = next(model.parameters())
    return x.to(like.device, like.dtype if x.is_floating_point() else None)


def forward(model: nn.Module, x: torch.Tensor, *, classifies: bool) -> torch.Tensor:
    """One logit a class, or one number a row."""
    return _shaped(model(suited(model, x)), classifies=classifies)


def _shaped(outputs: torch.Tensor, *, classifies: bool) -> torch.Tensor:
    outputs = outputs.reshape(len(outputs), -1)
    if not classifies:
        return outputs[:, 0]
    # A single logit is the log-odds of the second class.
    return functional.pad(outputs, (1, 0)) if outputs.shape[1] == 1 else outputs


class Descent(Protocol):
    """Another way to draw one epoch's batches, and to find each one's gradient."""

    def batches(self) -> Iterable[Array]: ...

    def backward(self, batch: Array) -> None: ...


class Lesson:
    """What is taught besides the task."""

    def mixed(self, x: torch.Tensor, y: torch.Tensor) -> Batch:
        """The batch to train on."""
        return x, y

    def loss(self, model: nn.Module) -> torch.Tensor | None:
        """A further term. Under privacy no noise covers it, so it may see no private row."""
        return None

    def stepped(self, model: nn.Module) -> None:
        """Called after each step."""


def train_round(
    model: nn.Module,
    holding: Holding,
    scaling: Scaling | None,
    settings: TrainingSettings,
    *,
    round_number: int,
    generator: np.random.Generator,
    class_weights: Sequence[float] | None = None,
    descent: Descent | None = None,
    lessons: Sequence[Lesson] = (),
) -> None:
    """Train `model` in place for one round's local epochs."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = Optimizer(trained, settings, settings.rate(round_number))
    losses = row_losses(model, holding.schema, class_weights)
    anchors = [parameter.detach().clone() for parameter in trained] if settings.proximal else []

    def batches() -> Iterable[Array]:
        # Of nearly equal size: a last one of a single row would break BatchNorm.
        order = generator.permutation(holding.train)
        return np.array_split(order, settings.batches(len(order)))

    def backward(batch: Array) -> None:
        x, y = holding.batch(batch, scaling)
        for lesson in lessons:
            x, y = lesson.mixed(x, y)
        # Over the rows, not over their weights, which would cancel at a site with one class.
        losses(model(suited(model, x)), y).mean().backward()

    set_to_train(model)
    with seeded(int(generator.integers(2**63)), trained[0].device):
        for _ in range(settings.local_epochs):
            for batch in descent.batches() if descent else batches():
                (descent.backward if descent else backward)(batch)
                for term in (lesson.loss(model) for lesson in lessons):
                    if term is not None:
                        term.backward()
                for parameter, anchor in zip(trained, anchors, strict=False):
                    if parameter.grad is not None:  # FedProx (Li et al. 2020, equation 2).
                        parameter.grad += settings.proximal * (parameter.detach() - anchor)
                if descent is None:
                    nn.utils.clip_grad_norm_(trained, settings.max_gradient_norm, foreach=True)
                optimizer.step()
                for lesson in lessons:
                    lesson.stepped(model)
    if settings.weight_decay:
        with torch.no_grad():
            for matrix in (parameter for parameter in trained if parameter.ndim >= 2):
                matrix.mul_(settings.shrinkage(round_number, len(holding.train)))


def set_to_train(model: nn.Module) -> None:
    model.train()
    for layer in filter(is_frozen_norm, model.modules()):
        layer.eval()


def row_losses(
    model: nn.Module, schema: Schema, class_weights: Sequence[float] | None
) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    """What turns the model's outputs and the labels into a loss for each row."""
    like, classifies = next(model.parameters()), bool(schema.answers)
    weights = like.new_tensor(class_weights) if class_weights else None

    def losses(outputs: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        outputs = _shaped(outputs, classifies=classifies)
        if not classifies:
            return (outputs - y.to(outputs)).square() / 2
        return functional.cross_entropy(outputs, y.to(like.device), weights, reduction="none")

    return losses


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Make torch's draws repeatable, and leave the caller's random state alone."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield


def scoring_batches(positions: Array, shape: Sequence[int]) -> list[Array]:
    rows = min(4096, max(16, _SCORING_VALUES // max(1, int(np.prod(shape)))))
    return [positions[start : start + rows] for start in range(0, len(positions), rows)]


def infer(model: nn.Module, inputs: Iterable[torch.Tensor], *, classifies: bool) -> Array:
    model.eval()
    with torch.no_grad():
        outputs = [forward(model, x, classifies=classifies).cpu() for x in inputs]
    return torch.cat(outputs).double().numpy()
