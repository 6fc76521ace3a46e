"""The sum of rows' gradients, each clipped first (Abadi et al. 2016)."""

from collections.abc import Callable, Iterator

import torch
from opacus.grad_sample import GradSampleModule
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from silomark.errors import ModelError

Losses = Callable[[Tensor, Tensor], Tensor]
"""From the model's outputs and the labels to a loss for each row."""

_WITH_WEIGHTS = (nn.Linear, nn.Conv2d, nn.GroupNorm, nn.LayerNorm)
_ROW_BY_ROW = (
    *(nn.ReLU, nn.Tanh, nn.GELU, nn.SiLU, nn.Sigmoid, nn.Dropout, nn.Identity, nn.Flatten),
    *(nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d),
)
_MOST_ROWS = 256
_MOST_VALUES = 1 << 26


def _leaves(model: nn.Module) -> Iterator[nn.Module]:
    if type(model) is nn.Sequential and not (model._forward_hooks or model._forward_pre_hooks):
        for layer in model:
            yield from _leaves(layer)
    else:
        yield model


def _is_plain(layers: list[nn.Module], trained: list[nn.Parameter]) -> bool:
    """Whether every layer keeps rows apart, and each weight is used once and by its own layer."""
    used = [id(p) for layer in layers for p in layer.parameters() if p.requires_grad]
    return sorted(used) == sorted(map(id, trained)) and all(
        type(layer) in (*_WITH_WEIGHTS, *_ROW_BY_ROW)
        and not (layer._forward_hooks or layer._forward_pre_hooks or vars(layer).get("inplace"))
        and getattr(layer, "start_dim", 1) > 0
        for layer in layers
    )


class Clipper:
    def __init__(self, model: nn.Module, losses: Losses, clip: float) -> None:
        self._model, self._losses, self._clip = model, losses, clip
        self._named = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.trained = list(self._named.values())
        self._layers = list(_leaves(model))
        self._is_plain = _is_plain(self._layers, self.trained)
        linear = [layer.weight for layer in self._layers if type(layer) is nn.Linear]
        spared = sum(w.numel() for w in linear if w.requires_grad) if self._is_plain else 0
        each_row = sum(p.numel() for p in self.trained) - spared
        self._rows = max(1, min(_MOST_ROWS, _MOST_VALUES // max(1, each_row)))

    def total(self, x: Tensor, y: Tensor, weights: Tensor) -> list[Tensor]:
        """For each trained tensor, the sum over rows of weight times clipped gradient."""
        sums = {p: torch.zeros_like(p) for p in self.trained}
        add = self._layer_by_layer if self._is_plain else self._row_by_row
        for start in range(0, len(x), self._rows):
            rows = slice(start, start + self._rows)
            add(x[rows], y[rows], weights[rows], sums)
        return list(sums.values())

    def _factors(self, squares: Tensor, weights: Tensor) -> Tensor:
        return (self._clip / (squares.sqrt() + 1e-6)).clamp(max=1) * weights

    def _layer_by_layer(
        self, x: Tensor, y: Tensor, weights: Tensor, sums: dict[nn.Parameter, Tensor]
    ) -> None:
        """One backward pass. A matrix's rows are never spelt out (Goodfellow 2015)."""
        seen, outputs, rows = [], [], x
        for layer in self._layers:
            before, rows = rows, layer(rows)
            if any(p.requires_grad for p in layer.parameters()):
                seen.append((layer, before.detach()))
                outputs.append(rows)
        backs = torch.autograd.grad(self._losses(rows, y).sum(), outputs)
        spelt: dict[nn.Parameter, Tensor] = {}
        factored = []
        for (layer, before), back in zip(seen, backs, strict=True):
            if isinstance(layer, nn.Linear) and before.ndim == 2:
                factored += [(layer.weight, before, back)] * layer.weight.requires_grad
                spelt |= {layer.bias: back} if layer.bias in sums else {}
            else:
                spelt |= GradSampleModule.GRAD_SAMPLERS[type(layer)](layer, [before], back)
        squares = _squares(spelt) + sum(
            a.square().sum(1) * b.square().sum(1) for _, a, b in factored
        )
        if not squares.isfinite().all():
            self._row_by_row(x, y, weights, sums)
            return
        factors = self._factors(squares, weights)
        for weight, before, back in factored:
            sums[weight].addmm_((back * factors[:, None]).T, before)  # type: ignore[index]
        _add(sums, spelt, factors)

    def _row_by_row(
        self, x: Tensor, y: Tensor, weights: Tensor, sums: dict[nn.Parameter, Tensor]
    ) -> None:
        """For any model. Each row goes through alone, so none can reach another's gradient."""

        def loss(named: dict[str, Tensor], row: Tensor, label: Tensor) -> Tensor:
            return self._losses(functional_call(self._model, named, (row[None],)), label[None])[0]

        named = {name: p.detach() for name, p in self._named.items()}
        try:
            found = vmap(grad(loss), (None, 0, 0), randomness="different")(named, x, y)
        except (RuntimeError, ValueError, NotImplementedError) as error:
            raise ModelError(
                "Private training needs each row's own gradient, and this model cannot give it "
                f"({str(error).splitlines()[0]}). Use GroupNorm for statistics over a batch, "
                "Opacus's DPLSTM or DPGRU for recurrence, and no branch on a tensor's value."
            ) from None
        # A row that overflows counts for nothing: an error would tell on it.
        spelt = {self._named[name]: rows.nan_to_num(0, 0, 0) for name, rows in found.items()}
        _add(sums, spelt, self._factors(_squares(spelt), weights))


def _squares(spelt: dict[nn.Parameter, Tensor]) -> Tensor:
    lengths = (
        torch.linalg.vector_norm(rows.reshape(len(rows), -1), dim=1) for rows in spelt.values()
    )
    return torch.as_tensor(sum(length.square() for length in lengths))


def _add(
    sums: dict[nn.Parameter, Tensor], spelt: dict[nn.Parameter, Tensor], factors: Tensor
) -> None:
    for parameter, rows in spelt.items():
        sums[parameter] += (factors @ rows.reshape(len(rows), -1)).view_as(parameter)
