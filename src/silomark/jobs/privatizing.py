"""Output perturbation: clips a finished model, and adds noise."""

from pathlib import Path

import numpy as np
from pydantic import BaseModel

from silomark.errors import ModelError, PrivacyError
from silomark.files import StrPath, refuse_existing
from silomark.models.forms import open_model
from silomark.models.layout import Layout
from silomark.models.weights import ModelLike, Weights, is_real, write_model
from silomark.privacy import mechanisms
from silomark.study.settings import DEFAULT_DELTA


class Privatized(BaseModel):
    epsilon: float
    delta: float
    mechanism: str
    noise: float
    """Its deviation on each weight."""
    kept: float
    """The share of the model's length that clipping left. Not private: keep it at the site."""
    guarantee: str
    warnings: list[str]


def privatize(
    model: ModelLike,
    out: StrPath,
    *,
    epsilon: float,
    clip: float,
    mechanism: str | None = None,
    delta: float | None = None,
    reference: "ModelLike | None" = None,
    force: bool = False,
) -> Privatized:
    """Write a private copy of a model as safetensors, without its metadata.

    What is clipped is the distance from a public `reference`, or else from zero. `mechanism` is
    `laplace`, or `gaussian`, which is the default once `delta` is given.
    """
    mechanism = (mechanism or ("laplace" if delta is None else "gaussian")).lower()
    if mechanism not in ("laplace", "gaussian") or (mechanism == "laplace" and delta is not None):
        raise PrivacyError("Use the mechanism 'laplace', or 'gaussian', which alone takes a delta.")
    mechanisms.check_positive(epsilon=epsilon, clip=clip)
    refuse_existing(Path(out), force=force)
    weights = open_model(model).weights
    public = _public(weights, reference)
    real = {name: array for name, array in weights.items() if is_real(array.dtype)}
    layout = Layout.of(real)
    origin = layout.cut(public, slice(0, layout.size), np.float64)
    change = layout.cut(real, slice(0, layout.size), np.float64) - origin
    if not np.isfinite(change).all():
        raise ModelError("The model holds NaN or infinity, which no noise can hide.")
    norm = 1 if mechanism == "laplace" else 2
    kept = clip / max(clip, float(np.linalg.norm(change, norm)))
    # Two clipped models lie at most twice the clip apart, whatever data they came from.
    if mechanism == "laplace":
        delta, deviation = 0.0, 2**0.5 * 2 * clip / epsilon
        noisy = mechanisms.laplace(change * kept, sensitivity=2 * clip, epsilon=epsilon)
    else:
        delta = DEFAULT_DELTA if delta is None else delta
        deviation = 2 * clip * mechanisms.gaussian_multiplier(epsilon, delta)
        noisy = mechanisms.gaussian(
            change * kept, sensitivity=2 * clip, epsilon=epsilon, delta=delta
        )
    others = {name: public.get(name, np.zeros_like(array)) for name, array in weights.items()}
    write_model(Path(out), others | layout.typed(layout.views(origin + noisy)), {})
    signal = kept * float(np.sqrt(np.mean(change**2)))
    return Privatized(
        epsilon=epsilon,
        delta=delta,
        mechanism=mechanism,
        noise=deviation,
        kept=kept,
        guarantee=(
            f"The copy is ({epsilon:g}, {delta:g})-private against any change to the training "
            f"data, one patient's or all: clipping to an L{norm} norm of {clip:g} bounds the whole "
            f"model, not a row, so the noise is set for a sensitivity of {2 * clip:g}. This holds "
            "only if the clip and any reference were chosen without the data, and each further "
            "copy spends as much again. Metadata and counters were dropped, since no noise "
            "covers them."
        ),
        warnings=[
            f"The noise is {deviation / max(signal, 1e-300):.3g} times what is left of the model, "
            "so expect it to be useless. Training under [privacy] costs far less."
        ]
        * (deviation > signal),
    )


def _public(weights: Weights, reference: "ModelLike | None") -> Weights:
    public = {} if reference is None else open_model(reference).weights
    if public and {n: a.shape for n, a in public.items()} != {
        n: a.shape for n, a in weights.items()
    }:
        raise ModelError(
            "The reference has other tensors. Give the model that training began from."
        )
    return public
