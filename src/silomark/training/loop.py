"""The one training loop."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from silomark.data.scaling import Scaling
from silomark.data.schema import Array
from silomark.errors import StudyError
from silomark.models.building import is_frozen_norm
from silomark.study.settings import TrainingSettings
from silomark.training.holdings import Holding

_SCORING_VALUES = 1 << 18


def choose_device(setting: str) -> torch.device:
    if setting == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(setting)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise StudyError(f'This machine has no device "{setting}". Use device = "auto".')
    return device


def forward(model: nn.Module, x: torch.Tensor, *, classifies: bool) -> torch.Tensor:
    """One logit a class, or one number a row."""
    like = next(model.parameters())
    x = x.to(like.device, like.dtype if x.is_floating_point() else None)
    outputs: torch.Tensor = model(x).reshape(len(x), -1)
    if not classifies:
        return outputs[:, 0]
    # A single logit is the log-odds of the second class.
    return functional.pad(outputs, (1, 0)) if outputs.shape[1] == 1 else outputs


def train_round(
    model: nn.Module,
    holding: Holding,
    scaling: Scaling | None,
    settings: TrainingSettings,
    *,
    round_number: int,
    generator: np.random.Generator,
    class_weights: Sequence[float] | None = None,
) -> None:
    """Train `model` in place for one round's local epochs."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = _optimizer(trained, settings, settings.rate(round_number))
    loss_of = _loss(model, holding, class_weights)
    anchors = [parameter.detach().clone() for parameter in trained] if settings.proximal else []
    model.train()
    for layer in filter(is_frozen_norm, model.modules()):
        layer.eval()
    with _seeded(generator, trained[0].device):
        for _ in range(settings.local_epochs):
            # Batches of nearly equal size: a last one of a single row would break BatchNorm.
            order = generator.permutation(holding.train)
            for positions in np.array_split(order, settings.batches(len(order))):
                optimizer.zero_grad()
                loss = loss_of(*holding.batch(positions, scaling))
                if anchors:  # FedProx (Li et al. 2020, equation 2).
                    drift = sum(
                        (p - a).square().sum() for p, a in zip(trained, anchors, strict=True)
                    )
                    loss = loss + settings.proximal / 2 * drift
                loss.backward()
                nn.utils.clip_grad_norm_(trained, settings.max_gradient_norm, foreach=True)
                optimizer.step()
    optimizer.zero_grad()
    if settings.weight_decay:
        with torch.no_grad():
            for matrix in (parameter for parameter in trained if parameter.ndim >= 2):
                matrix.mul_(settings.shrinkage(round_number, len(holding.train)))


def _optimizer(
    trained: list[nn.Parameter], settings: TrainingSettings, rate: float
) -> torch.optim.Optimizer:
    if settings.optimizer == "adam":
        return torch.optim.Adam(trained, rate, betas=(settings.momentum, 0.999), fused=True)
    return torch.optim.SGD(trained, rate, momentum=settings.momentum, foreach=True)


def _loss(
    model: nn.Module, holding: Holding, class_weights: Sequence[float] | None
) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    like, classifies = next(model.parameters()), bool(holding.schema.answers)
    weights = like.new_tensor(class_weights) if class_weights else None

    def loss_of(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        outputs = forward(model, x, classifies=classifies)
        if not classifies:
            return functional.mse_loss(outputs, y.to(outputs)) / 2
        # Divided by the rows, not by their weights, which would cancel at a site with one class.
        return functional.cross_entropy(outputs, y.to(like.device), weights, reduction="sum") / len(
            y
        )

    return loss_of


@contextmanager
def _seeded(generator: np.random.Generator, device: torch.device) -> Iterator[None]:
    """Make dropout repeatable, and leave the caller's random state alone."""
    seed = int(generator.integers(2**63))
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
