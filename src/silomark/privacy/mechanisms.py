"""The three basic mechanisms. `sensitivity` is the most that one person can move the values."""

import math
from collections.abc import Callable

from numpy.typing import ArrayLike
from scipy import optimize, special

from silomark.errors import PrivacyError
from silomark.models.weights import Array
from silomark.privacy import noise


def check_positive(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < (1 if name == "delta" else math.inf):
            limits = "between 0 and 1" if name == "delta" else "above 0, and finite"
            raise PrivacyError(f"'{name}' must be {limits}. It is {value}.")


def gaussian_delta(epsilon: float, multiplier: float) -> float:
    """Balle and Wang 2018, Theorem 8. The noise's deviation is `multiplier` sensitivities."""
    near, far = (
        1 / (2 * multiplier) - epsilon * multiplier,
        -1 / (2 * multiplier) - epsilon * multiplier,
    )
    return float(special.ndtr(near) - math.exp(min(0, epsilon + special.log_ndtr(far))))


def least_enough(shortfall: Callable[[float], float], tolerance: float = 1e-12) -> float:
    """The least positive number, rounded up, at which a falling function is at most 0."""
    low = high = 1.0
    while shortfall(high) > 0:
        low, high = high, 2 * high
        if high > 1e12:
            raise PrivacyError("No amount of noise reaches that. Raise epsilon or delta.")
    while low == high or shortfall(low) <= 0:
        low, high = low / 2, low
        if low < 1e-9:
            return high
    found = optimize.brentq(shortfall, low, high, xtol=tolerance * low)
    while shortfall(found) > 0:
        found *= 1 + tolerance
    return float(found)


def gaussian_multiplier(epsilon: float, delta: float) -> float:
    check_positive(epsilon=epsilon, delta=delta)
    return least_enough(lambda multiplier: gaussian_delta(epsilon, multiplier) - delta)


def laplace(values: ArrayLike, *, sensitivity: float, epsilon: float) -> Array:
    """Epsilon-private values. The sensitivity is in the L1 norm."""
    check_positive(sensitivity=sensitivity, epsilon=epsilon)
    return noise.add_laplace(values, sensitivity / epsilon)


def gaussian(values: ArrayLike, *, sensitivity: float, epsilon: float, delta: float) -> Array:
    """(Epsilon, delta)-private values, with the least noise that is. Sensitivity is in L2."""
    check_positive(sensitivity=sensitivity)
    return noise.add_gaussian(values, sensitivity * gaussian_multiplier(epsilon, delta))


def exponential(scores: ArrayLike, *, sensitivity: float, epsilon: float) -> int:
    """The index of a high score, chosen epsilon-privately (McSherry and Talwar 2007)."""
    check_positive(sensitivity=sensitivity, epsilon=epsilon)
    return noise.noisy_argmax(scores, 2 * sensitivity / epsilon)
