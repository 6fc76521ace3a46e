"""Epsilon, derived from a list of what was released."""

import math
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache

from silomark.privacy.events import Event, merged
from silomark.privacy.mechanisms import check_positive, gaussian_delta, least_enough

_ORDERS = [*(1 + n / 10 for n in range(1, 100)), *range(11, 64), *(2**n for n in range(6, 13))]
# Past these, PRV's grid outgrows the memory, and RDP's looser bound is used.
_MOST_FOR_PRV = 100.0
_MOST_GRID = 3e6


def _history(events: Iterable[Event]) -> tuple[tuple[float, float, int], ...]:
    """As Opacus takes it. Releases of all the data add up to one (Dong et al. 2022)."""
    events = merged(events)
    whole = sum(e.steps / e.noise_multiplier**2 for e in events if e.sample_rate == 1)
    sampled = [(e.noise_multiplier, e.sample_rate, e.steps) for e in events if e.sample_rate < 1]
    return (*sampled, *([(whole**-0.5, 1.0, 1)] if whole else []))


def rdp_epsilon(events: Iterable[Event], delta: float) -> float:
    from opacus.accountants import RDPAccountant

    accountant = RDPAccountant()
    accountant.history = list(_history(events))
    with warnings.catch_warnings(action="ignore"):
        return max(0.0, float(accountant.get_epsilon(delta, alphas=_ORDERS)))


def epsilon_of(events: Iterable[Event], delta: float) -> float:
    """The tightest upper bound on offer: exact without sampling, else PRV's (Gopi et al. 2021)."""
    check_positive(delta=delta)
    return _epsilon_of(merged(events), delta)


@lru_cache(4096)
def _epsilon_of(events: tuple[Event, ...], delta: float) -> float:
    history = _history(events)
    if not history:
        return 0.0
    if history[0][1] == 1:
        return least_enough(lambda epsilon: gaussian_delta(epsilon, history[0][0]) - delta)
    from opacus.accountants import PRVAccountant

    bounds, accountant = [rdp := rdp_epsilon(events, delta)], PRVAccountant()
    accountant.history, error = list(history), min(0.01, rdp / 50) * max(1.0, rdp / 10)
    grid = (rdp + 3) * math.sqrt(10 * sum(steps for *_, steps in history)) / (error or 1e-9)
    if rdp < _MOST_FOR_PRV and grid * max(1, len(history) / 2) < _MOST_GRID:
        with warnings.catch_warnings(action="ignore"), suppress(RuntimeError, ValueError):
            bounds.append(float(accountant.get_epsilon(delta, eps_error=error)))
    return min(bound for bound in bounds if bound >= 0)


def noise_for(
    epsilon: float, delta: float, sample_rate: float, steps: int, besides: Sequence[Event] = ()
) -> float:
    """The noise multiplier that keeps these steps, and those `besides`, within `epsilon`."""
    check_positive(epsilon=epsilon, delta=delta)

    def excess(multiplier: float) -> float:
        own = Event(noise_multiplier=multiplier, sample_rate=sample_rate, steps=steps)
        return epsilon_of([own, *besides], delta) - epsilon

    return least_enough(excess, tolerance=2e-3)
