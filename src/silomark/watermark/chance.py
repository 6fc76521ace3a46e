"""P-values, kept as base-10 logarithms because strong evidence underflows a float."""

import math

FALSE_ALARM_RATE = 1e-9
LOG10_DISPUTE_RATE = -128 * math.log10(2)
"""A claimant can try secrets until one fits, so a dispute needs 2^-128."""
_SMALLEST_LOG10_P = -300


def is_proof(log10_p: float) -> bool:
    return log10_p <= math.log10(FALSE_ALARM_RATE)


def p_value(log10_p: float) -> float:
    return float(10.0 ** max(log10_p, _SMALLEST_LOG10_P))


def bonferroni(log10_p: float, tests: int) -> float:
    return min(0.0, log10_p + math.log10(tests))


def corrected(z: float, tests: int) -> float:
    """The chance that the best of so many standard normal scores reaches `z`, at most."""
    return bonferroni(log10_normal_tail(z), tests)


def log10_normal_tail(z: float) -> float:
    if z < 30:
        return math.log10(math.erfc(z / math.sqrt(2)) / 2)
    # Near where erfc underflows, Mills' ratio bounds the tail from above to within 0.1%.
    return (-z * z / 2 - math.log(z * math.sqrt(2 * math.pi))) / math.log(10)


def log10_binomial_tail(agreeing: int, bits: int) -> float:
    ways = sum(math.comb(bits, k) for k in range(agreeing, bits + 1))
    return min(0.0, math.log10(ways) - bits * math.log10(2))
