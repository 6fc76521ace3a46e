"""Holds out a share of a site's rows for testing."""

import hashlib

import numpy as np

from silomark.data.schema import Array


def site_generator(seed: int, site: str, *purpose: int) -> np.random.Generator:
    """Repeatable randomness for splits and training. Never for keys or noise."""
    name = int.from_bytes(hashlib.sha256(site.encode()).digest()[:8], "little")
    return np.random.default_rng([seed, name, *purpose])


def units_of(patients: Array) -> tuple[Array, Array]:
    """For each row, its patient's number from 0, and the row's share of that patient."""
    _, units, sizes = np.unique(patients, return_inverse=True, return_counts=True)
    return units, 1 / sizes[units]


def split(
    rows: int, patients: Array | None, *, share: float, seed: int, site: str
) -> tuple[Array, Array]:
    """Return the positions of the training rows and of the test rows."""
    if patients is None:
        held = site_generator(seed, site).permutation(rows) < min(rows - 1, round(share * rows))
    else:
        # Decided by the patient alone, so one seen at two sites is on the same side at both.
        multiplier = np.random.default_rng(seed).integers(2**64, dtype=np.uint64) | np.uint64(1)
        held = patients * multiplier < share * 2.0**64
    return np.flatnonzero(~held), np.flatnonzero(held)
