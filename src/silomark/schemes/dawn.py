"""DAWN (Szyller et al. 2020): a served model changes a few answers, which a copy repeats."""

import hashlib
import hmac
import io
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from silomark import keystream
from silomark.data.schema import Array
from silomark.errors import ModelError
from silomark.files import StrPath, write_atomic
from silomark.schemes.triggers import Probe, other_labels
from silomark.schemes.verdicts import verdict_of
from silomark.watermark.key import OwnerKey
from silomark.watermark.key_file import as_key
from silomark.watermark.verdict import Verdict

Predict = Callable[[Array], Any]


class Dawn:
    """Wraps a function from an array of inputs to class numbers, or to a score for each class."""

    def __init__(
        self,
        predict: Predict,
        key: OwnerKey | StrPath,
        log: StrPath,
        *,
        classes: int,
        rate: float = 0.004,
    ) -> None:
        """The folder `log` keeps each customer's changed queries, so guard it as patient data."""
        if classes < 2 or not 0 < rate <= 0.005:
            raise ModelError("Give at least 2 classes, and a rate above 0 and up to 0.005.")
        self._predict, self._key, self._log = predict, as_key(key), Path(log)
        self._secret = keystream.derive(self._key.seed("mark"), "dawn")
        self._classes, self._rate = classes, rate

    def _draws(self, x: Array) -> Array:
        """Two numbers for each input: whether its answer changes, and to what."""
        rows = np.ascontiguousarray(x, "<f4").reshape(len(x), -1) + np.float32(0)
        hashes = b"".join(hmac.digest(self._secret, row.tobytes(), "sha256") for row in rows)
        return np.asarray(np.frombuffer(hashes, "<u8").reshape(-1, 4)[:, :2] / 2.0**64)

    def _changed(self, x: Array, true: Array) -> Array:
        options = other_labels(true, self._classes)
        choices = (self._draws(x)[:, 1] * len(options)).astype(np.int64)
        return np.asarray(options[choices, np.arange(len(x))])

    def _folder(self, customer: str) -> Path:
        return self._log / hashlib.sha256(customer.encode()).hexdigest()[:32]

    def __call__(self, x: Any, customer: str) -> Array:
        answers, x = np.array(self._predict(x)), np.asarray(x)
        if len(rows := np.flatnonzero(self._draws(x)[:, 0] < self._rate)):
            true = _classes(answers[rows], self._classes)
            # Logged first: a changed answer that nobody remembers is only a wrong one.
            np.savez(content := io.BytesIO(), x=x[rows], y=true)
            path = self._folder(customer) / f"{secrets.token_hex(8)}.npz"
            write_atomic(path, content.getvalue(), private=True)
            changed = self._changed(x[rows], true)
            if answers.ndim == 1:
                answers[rows] = changed
            else:
                swapped = answers[rows, changed], answers[rows, true]
                answers[rows, true], answers[rows, changed] = swapped
        return answers

    def verify(self, suspect: Predict, customer: str) -> Verdict:
        """Was the suspect trained on the answers that this customer got?"""
        if not (logged := [dict(np.load(path)) for path in self._folder(customer).glob("*.npz")]):
            raise ModelError(f"No answer to '{customer}' was ever changed. Check the name.")
        x, true = (np.concatenate([one[name] for one in logged]) for name in "xy")
        first = np.unique(self._draws(x), return_index=True, axis=0)[1]
        x, true = x[first], true[first]
        probe = Probe(x, np.arange(len(x)), other_labels(true, self._classes), b"")
        found = probe.reading(
            _classes(np.asarray(suspect(x)), self._classes), self._changed(x, true)
        )
        return verdict_of(found, self._key, "dawn")


def _classes(answers: Array, count: int) -> Array:
    found = answers.argmax(axis=1) if answers.ndim == 2 else answers
    if found.ndim != 1 or not np.isin(found, range(count)).all():
        raise ModelError(f"Answers must be class numbers from 0 to {count - 1}, or rows of scores.")
    return np.asarray(found, np.int64)
