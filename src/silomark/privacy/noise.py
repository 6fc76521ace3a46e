"""All privacy noise and sampling. It is keyed by the operating system, and takes no seed.

Noise made from floats leaks through its last bits (Mironov 2012). So small releases use OpenDP's
exact samplers. Large ones add float64 noise and round the result to float32, which drops those
bits: a defence in practice, not a proof.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from opendp import domains, measurements, measures, metrics, mod
from scipy import special

from silomark import keystream
from silomark.errors import PrivacyError
from silomark.models.weights import Array

EXACT_UP_TO = 20_000


def signed_uniforms(count: int) -> Array:
    """Uniform between -1 and 1 and never either, on a grid of 2^53 points."""
    words = np.frombuffer(keystream.stream(keystream.fresh_seed(), 8 * count), "<i8")
    values: Array = (words >> 11) + 0.5
    values *= 2.0**-52
    return values


def uniforms(count: int) -> Array:
    return np.abs(signed_uniforms(count))


def normals(count: int) -> Array:
    values: Array = special.erfinv(signed_uniforms(count)) * np.sqrt(2)
    return values


def ball_laplace(dimensions: int, scale: float) -> Array:
    """A vector whose density falls as exp(-length / scale)."""
    direction, length = normals(dimensions), -scale * np.log(uniforms(dimensions)).sum()
    vector: Array = direction * length / np.linalg.norm(direction)
    return vector


def _finite(values: ArrayLike) -> Array:
    array = np.array(values, np.float64)
    if not np.isfinite(array).all():
        raise PrivacyError("No noise can hide NaN or infinity. Impute or clip the values first.")
    return array


def _vectors() -> Any:
    mod.enable_features("contrib")
    return domains.vector_domain(domains.atom_domain(T=float, nan=False))


def add_gaussian(values: ArrayLike, deviation: float) -> Array:
    array = _finite(values)
    if not 0 < array.size <= EXACT_UP_TO:
        return (array + deviation * normals(array.size).reshape(array.shape)).astype(np.float32)
    mechanism = measurements.make_gaussian(
        _vectors(), metrics.l2_distance(T=float), scale=float(deviation)
    )
    return np.reshape(mechanism(array.ravel()), array.shape)


def add_laplace(values: ArrayLike, scale: float) -> Array:
    array = _finite(values)
    if not 0 < array.size <= EXACT_UP_TO:
        signed = signed_uniforms(array.size).reshape(array.shape)
        return (array + np.copysign(scale * np.log(np.abs(signed)), signed)).astype(np.float32)
    mechanism = measurements.make_laplace(
        _vectors(), metrics.l1_distance(T=float), scale=float(scale)
    )
    return np.reshape(mechanism(array.ravel()), array.shape)


def noisy_argmax(scores: ArrayLike, scale: float) -> int:
    """An index, with probability in step with exp(score / scale)."""
    # This measure makes OpenDP add Gumbel noise, which is the exponential mechanism.
    measure, distance = measures.zero_concentrated_divergence(), metrics.linf_distance(T=float)
    mechanism = measurements.make_noisy_max(_vectors(), distance, measure, scale=float(scale))
    return int(mechanism(_finite(scores).ravel()))
