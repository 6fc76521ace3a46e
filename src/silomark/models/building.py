"""Builds a study's starting model, and finds which of its tensors travel."""

import importlib
import inspect
import math
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import nn

from silomark.errors import ModelError, StudyError, nearest
from silomark.models.forms import open_model, unwrapped
from silomark.models.layout import MAX_VALUES, Layout, Role, TensorSpec
from silomark.models.weights import read_model, to_state_dict
from silomark.models.zoo import built_in
from silomark.study.settings import BUILT_IN_MODELS, ModelSettings, default_kind

Builder = Callable[..., nn.Module]
_KEEPS_STATISTICS = "_silomark_keeps_statistics"


def build(
    kind: str | Builder, shape: Sequence[int], outputs: int, hidden: Sequence[int]
) -> nn.Module:
    if isinstance(kind, str) and kind in BUILT_IN_MODELS:
        widths = [math.prod(shape), *hidden, outputs]
        if kind == "mlp" and sum(map(int.__mul__, widths, widths[1:])) > MAX_VALUES:
            raise StudyError(f"The mlp would have over {MAX_VALUES:,} weights. Narrow 'hidden'.")
        return built_in(kind, shape, outputs, hidden)
    builder = _import_builder(kind) if isinstance(kind, str) else kind
    offered = {"input_shape": tuple(shape), "inputs": math.prod(shape), "outputs": outputs}
    wanted = inspect.signature(builder).parameters
    try:
        model: Any = builder(**{name: offered[name] for name in offered if name in wanted})
    except TypeError as error:
        raise StudyError(
            f"The model builder failed: {error}. It may take any of: {', '.join(offered)}."
        ) from error
    if not isinstance(model, nn.Module):
        raise StudyError(f"The model builder returned {type(model).__name__}, not an nn.Module.")
    return model


def _import_builder(kind: str) -> Builder:
    module, _, function = kind.partition(":")
    try:
        builder: Builder = getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError, ValueError) as error:
        raise StudyError(
            f"Cannot import the model builder '{kind}': {error}. "
            "Install its package, or put it beside the study file."
        ) from None
    return builder


def starting_model(
    settings: ModelSettings, shape: Sequence[int], outputs: int, seed: int
) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return build(settings.kind or default_kind(shape), shape, outputs, settings.hidden)


def load_start(model: nn.Module, path: Path) -> list[str]:
    """Load starting weights, and return the last layer's tensors if they start afresh."""
    stored = {unwrapped(name): array for name, array in open_model(path).weights.items()}
    own = model.state_dict()
    given = to_state_dict({n: stored[unwrapped(n)] for n in own if unwrapped(n) in stored})
    fitting = {n: given[n] for n in own if n in given and given[n].shape == own[n].shape}
    loaded = {own[name].data_ptr() for name in fitting}
    lacking = [
        name
        for name, tensor in own.items()
        if tensor.data_ptr() not in loaded and not name.endswith("num_batches_tracked")
    ]
    last_layer = [name for name, _ in model.named_parameters()][-1].rpartition(".")[0]
    misfits = [name for name in lacking if name.rpartition(".")[0] != last_layer or not fitting]
    if misfits:
        name = misfits[0]
        found = f"has shape {tuple(given[name].shape)}" if name in given else "is missing"
        raise ModelError(
            f"{path} does not fit the model: '{name}' {found}, and must be "
            f"{tuple(own[name].shape)} ({len(misfits)} tensors do not fit). "
            "Check 'kind' and 'hidden' under [model], and the data's channels."
        )
    model.load_state_dict(fitting, strict=False)
    return lacking


def freeze(model: nn.Module, patterns: Sequence[str]) -> set[str]:
    """Stop the matching tensors from training, and return their names."""
    state = model.state_dict(keep_vars=True)
    frozen = set()
    for pattern in patterns:
        matches = {n for n in state if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")}
        if not matches:
            layers = [name for name, _ in model.named_modules()]
            raise StudyError(f"frozen: no tensor matches '{pattern}'.{nearest(pattern, layers)}")
        frozen |= matches
    for name in frozen:
        state[name].requires_grad_(False)
    return frozen


def is_frozen_norm(layer: nn.Module) -> bool:
    """Whether this is a frozen BatchNorm or the like, whose statistics then stay put too."""
    own = list(layer.parameters(recurse=False))
    tracks = getattr(layer, "track_running_stats", False)
    is_still = bool(own) and not any(parameter.requires_grad for parameter in own)
    return bool(tracks) and (is_still or hasattr(layer, _KEEPS_STATISTICS))


def make_private(model: nn.Module) -> set[str]:
    """Ready a model for private training. Returns its buffers, which no clip or noise covers.

    BatchNorm keeps its starting statistics, so that no row reaches another through them.
    """
    for layer in model.modules():
        if getattr(layer, "inplace", False) is True:
            layer.inplace = False  # type: ignore[assignment]
        if getattr(layer, "track_running_stats", False):
            setattr(layer, _KEEPS_STATISTICS, True)
    return {name for name, _ in model.named_buffers(remove_duplicate=False)}


def travelling(model: nn.Module, frozen: set[str]) -> Layout:
    """Lay out the trained parameters, and the buffers that training may change."""
    still = {name for name, layer in model.named_modules() if is_frozen_norm(layer)}
    arrays = read_model(model)[0]
    specs, ties = [], {}
    first_names: dict[int, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, nn.Parameter):
            role, travels = Role.WEIGHT, tensor.requires_grad
        else:
            is_mask = tensor.dtype == torch.bool or bool(tensor.isinf().any())
            is_still = name in frozen or name.rpartition(".")[0] in still
            role, travels = Role.BUFFER, not (is_mask or is_still)
        if not travels:
            continue
        if (first := first_names.setdefault(id(tensor), name)) == name:
            specs.append(TensorSpec(name, arrays[name].shape, arrays[name].dtype, role))
        else:
            ties[name] = first
    if not any(spec.role == Role.WEIGHT for spec in specs):
        raise StudyError("The model has nothing to train. Leave a layer out of 'frozen'.")
    return Layout(tuple(specs), ties)
