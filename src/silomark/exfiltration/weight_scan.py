"""Looks for structure where training leaves none. Imports no torch."""

import re
from collections.abc import Iterator
from itertools import chain

import numpy as np

from silomark.exfiltration.findings import Finding
from silomark.models.weights import Array, Weights, is_real

_BYTES = np.arange(256)
# Rounding to a grid adds trailing zeros, but leaves bytes with equally many equally likely.
_BY_TRAILING_ZEROS = np.unique(_BYTES & -_BYTES, return_inverse=True)[1]
# However biased a bit is, bytes of it with equally many ones are equally likely.
_BY_ONES = np.bitwise_count(_BYTES).astype(np.int64)
_BLOCK, _STRIDE = 2048, 1 << 20
_FEWEST_SYMBOLS, _CHI_SQUARED, _NATS = 48, 600, 30
_SMALL = 16
_KNOWN_BUFFER = re.compile(r"scale|zero_point|zeros|qweight|g_idx|quant|mask|_ids$|index|bias$")


def _is_uneven(symbols: Array, classes: Array, block: int, slack: int) -> Array:
    """For each block, whether some byte is surely over `slack` times as likely as its like."""
    count = -(-len(symbols) // block)
    cells = np.repeat(np.arange(0, 256 * count, 256), block)[: len(symbols)]
    cells += symbols
    order, sizes = classes.argsort(kind="stable"), np.bincount(classes)
    seen = np.bincount(cells, minlength=256 * count).reshape(count, 256)[:, order]
    starts = sizes.cumsum() - sizes
    totals = np.add.reduceat(seen, starts, axis=1).clip(1)
    chi = (np.add.reduceat(seen**2, starts, axis=1) * sizes / totals - totals).sum(axis=1)
    # Chernoff's bound on the fullest cell finds a payload that is mostly zeros.
    most = np.minimum(slack / sizes, 1)
    share = np.maximum(np.maximum.reduceat(seen, starts, axis=1) / totals, most)
    rest = (1 - share).clip(1e-9) / (1 - most).clip(1e-9)
    surprise = totals * (share * np.log(share / most) + (1 - share) * np.log(rest))
    return np.asarray(((chi > _CHI_SQUARED) & (slack == 1)) | (surprise.max(axis=1) > _NATS))


def _uneven_spans(values: Array) -> Iterator[slice]:
    """The stretches whose lowest byte, or whose lowest bits read in a row, are not noise."""
    lowest = _lowest_bytes(values)
    tests = [(np.packbits(lowest & 1), _BY_ONES, _BLOCK // 4, 8, 1)]
    # Scaling by a constant skips some fractions, and can make others twice as likely.
    tests += [(lowest, _BY_TRAILING_ZEROS, _BLOCK, 1, 2)] * (values.itemsize > 2)
    for symbols, classes, block, width, slack in tests:
        if len(symbols) >= _FEWEST_SYMBOLS:
            for number in np.flatnonzero(_is_uneven(symbols, classes, block, slack)).tolist():
                yield slice(number * block * width, min((number + 1) * block * width, len(values)))


def _biased_spans(values: Array) -> Iterator[slice]:
    """The stretches whose lowest bit is mostly zero, in a tensor where it is otherwise a coin."""
    if values.itemsize <= 2 or (count := len(values) // _BLOCK) < 4:
        return
    lowest = _lowest_bytes(values[: count * _BLOCK]).reshape(count, _BLOCK)
    # A byte of zeros is left out: pruning and half precision make those.
    held = np.count_nonzero(lowest, axis=1)
    shares = np.count_nonzero(lowest & 1, axis=1) / held.clip(1)
    # A sum of larger numbers leaves trailing zeros, so the coin need not be fair.
    if 0.3 < (usual := np.median(shares)) < 0.53:
        for number in np.flatnonzero((held > _BLOCK // 2) & (shares < usual - 0.15)).tolist():
            yield slice(number * _BLOCK, (number + 1) * _BLOCK)


def _lowest_bytes(values: Array) -> Array:
    return np.ascontiguousarray(values).view(np.uint8)[:: values.itemsize].copy()


def _low_bits(array: Array) -> Iterator[slice]:
    flat = array.reshape(-1)
    for start in range(0, flat.size, _STRIDE):
        part = flat[start : start + _STRIDE]
        for span in chain(_uneven_spans(part), _biased_spans(part)):
            if _is_not_repetition(part[span]) and not _is_one_constant(part[span]):
                yield slice(start + span.start, start + span.stop)


def _is_one_constant(values: Array) -> bool:
    """Whether one repeated value explains it, as in the statistics of dead channels."""
    sizes = np.abs(values.astype(np.float64))
    distinct, counts = np.unique(sizes, return_counts=True)
    rest = values[sizes != distinct[counts.argmax()]]
    return counts.max() > max(4, len(values) // 50) and not any(_uneven_spans(rest))


def _is_not_repetition(values: Array) -> bool:
    """Quantised and constant weights repeat as wholes, which is no payload."""
    words = values.view(f"u{values.itemsize}")
    held = words[words & 0xFF != 0]
    if values.itemsize == 2:
        return len(np.unique(held)) > min(300, len(held) // 4)
    return len(np.unique(held)) > 0.6 * len(held)


def _has_text_in_signs(array: Array) -> bool:
    """The top bit of text is constant, so every eighth sign is."""
    signs = np.signbit(array.reshape(-1)[: array.size // _BLOCK * _BLOCK])
    shares = signs.reshape(-1, _BLOCK // 8, 8).mean(axis=1)
    is_fixed, is_mixed = np.abs(shares - 0.5) > 0.46, np.abs(shares - 0.5) < 0.25
    return bool(array.size // len(array) > 32 and (is_fixed.any(1) & (is_mixed.sum(1) > 2)).any())


def _is_lopsided(array: Array) -> bool:
    """Trained weights are lopsided only through heavy tails. Pixels are so without them."""
    values = array.reshape(-1)[:: array.size // 50_000 | 1].astype(np.float64)
    low, middle, high = np.quantile(values, [0.1, 0.5, 0.9])
    return bool(low < 0 < high and abs(high + low - 2 * middle) > 0.45 * (high - low))


def _is_like_data(name: str, array: Array) -> bool:
    values = array.reshape(-1)[:: array.size // 10_000 | 1].astype(np.float64)
    values = values[np.isfinite(values)]
    if not is_real(array.dtype):
        is_counting = len(np.unique(np.diff(array.reshape(-1)[:1000].astype(np.int64)))) <= 2
        is_quantised = array.dtype == np.int8 and array.ndim > 1
        is_known = _KNOWN_BUFFER.search(name) or is_counting or is_quantised
        return not is_known and len(np.unique(values)) > 1
    # People type few digits, and training never does.
    large = values[np.abs(values) > 1]
    is_typed = np.abs(large * 100 - np.rint(large * 100)) < 2e-5 * np.abs(large)
    is_varied = len(np.unique(large)) > 8 and not (np.diff(values) > 0).all()
    return is_varied and len(large) > len(values) / 10 and is_typed.mean() > 0.9


def scan_weights(weights: Weights, *, only_spare: bool = False) -> Iterator[Finding]:
    for name, array in weights.items():
        if array.dtype.kind in "cSUV" and not is_real(array.dtype):
            yield Finding(kind="spare tensor", where=name, detail="It holds no real numbers.")
        elif array.size >= _SMALL and _is_like_data(name, array):
            yield Finding(
                kind="spare tensor", where=name, detail="It looks like data, not weights."
            )
        elif is_real(array.dtype) and array.size and not only_spare:
            if spans := list(_low_bits(array)):
                first, last = min(s.start for s in spans), max(s.stop for s in spans)
                detail = f"The low bits are not noise, between weights {first:,} and {last:,}."
                yield Finding(kind="low bits", where=name, detail=detail)
            if array.ndim >= 2 and array.size >= 2 * _BLOCK:
                if _has_text_in_signs(array):
                    yield Finding(kind="signs", where=name, detail="Every eighth sign is fixed.")
                if _is_lopsided(array):
                    detail = "The weights are spread as data is, not as training leaves them."
                    yield Finding(kind="correlated values", where=name, detail=detail)
