"""Writes a copy of a model with its hidden payloads destroyed, and its marks kept."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import BaseModel

from silomark.errors import ModelError, nearest
from silomark.exfiltration.scrubbing import with_random_signs, without_low_bits
from silomark.exfiltration.weight_scan import scan_weights
from silomark.files import StrPath, refuse_existing
from silomark.jobs.scanning import card_of, expected_tensors, open_whole
from silomark.models.forms import unwrapped
from silomark.models.weights import ModelLike, Weights
from silomark.watermark.finished import mark_clear
from silomark.watermark.key import IN_WEIGHTS, OwnerKey
from silomark.watermark.key_file import as_key
from silomark.watermark.suspect import Suspect
from silomark.watermark.tracing import Scores
from silomark.watermark.verdict import judge

if TYPE_CHECKING:
    from silomark.models.building import Builder
    from silomark.training.bench import Bench

DEFENCES = ("distil", "fine-prune", "signs", "random-bits", "low-bits")
_BLIND_SHARE = 0.1


class Sanitized(BaseModel):
    applied: list[str] = []
    dropped: list[str] = []
    """Tensors that the model has no use for. Unknown metadata is always dropped."""
    before: float | None = None
    """Accuracy, or R², on the test rows."""
    after: float | None = None
    suspicious_rows: dict[str, list[int | str]] = {}
    """By method. They were left out of any training."""
    warnings: list[str] = []


def sanitize(
    model: ModelLike,
    out: StrPath,
    *,
    data: Any = None,
    test: Any = None,
    defences: Sequence[str] = (),
    max_loss: float = 1.0,
    key: OwnerKey | StrPath | None = None,
    remove_mark: bool = False,
    reference: "ModelLike | None" = None,
    label: str | None = None,
    builder: "str | Builder | None" = None,
    passphrase: str | None = None,
    force: bool = False,
) -> Sanitized:
    """Write a clean copy in the same form. `max_loss` is in points, on `test` or a fifth of `data`.

    Left out, `defences` is the strongest that `data`, and `key` or `remove_mark`, allow.
    """
    refuse_existing(Path(out), force=force)
    stored, done = open_whole(model), Sanitized()
    card, opened = card_of(stored), None if key is None else as_key(key, passphrase)
    may_distil = bool(opened or remove_mark)
    chosen = _chosen(defences, has_data=data is not None, may_distil=may_distil)
    if card and card.epsilon and {"distil", "fine-prune"} & {*chosen}:
        if defences:
            raise ModelError("Training on rows would void the model's epsilon. Choose 'low-bits'.")
        chosen = ["low-bits"]
    expected = expected_tensors(stored, reference)
    weights = {n: a for n, a in stored.weights.items() if not expected or unwrapped(n) in expected}
    done.dropped = [name for name in stored.weights if name not in weights]
    marks = _Marks(weights, opened) if opened else None
    if data is None:
        weights = with_random_signs(weights, _BLIND_SHARE) if "signs" in chosen else weights
        done.applied = chosen
    else:
        from silomark.jobs.benches import open_bench  # Slow, and low bits do without torch.

        source = replace(stored, weights=weights) if isinstance(model, str | os.PathLike) else model
        bench, read, _ = open_bench(source, [data, *[test] * (test is not None)], builder, label)
        _split(bench, read[0].names, done, has_test=test is not None)
        how = {"strict": bool(defences), "gently": not may_distil}
        trained = _defend(bench, chosen, max_loss / 100, marks, done, **how)
        weights = {name: trained[name].astype(array.dtype) for name, array in weights.items()}
    if {"low-bits", "random-bits"} & {*chosen}:
        weights = without_low_bits(weights, randomise="random-bits" in chosen)
    if marks and not marks.are_in(weights):
        raise ModelError("The mark would not survive this. Choose a milder defence.")
    done.warnings += [
        f"'{found.where}' looks like data. If the model does not need it, give --reference."
        for found in scan_weights({} if expected else stored.weights, only_spare=True)
    ]
    if not any(step.startswith("distil") for step in done.applied):
        done.warnings.append(
            "Only 'distil' closes every channel. It needs --data, and --key or --remove-mark."
        )
    stored.write_bare(Path(out), weights, card.metadata() if card else {"format": "pt"})
    return done


def _chosen(asked: Sequence[str], *, has_data: bool, may_distil: bool) -> list[str]:
    asked = [name.strip().lower().replace("distill", "distil") for name in asked]
    for name in asked:
        if name not in DEFENCES:
            raise ModelError(f"Choose among {', '.join(DEFENCES)}.{nearest(name, DEFENCES)}")
        if name in DEFENCES[:2] and not has_data:
            raise ModelError(f"'{name}' trains the model, so it needs rows. Give --data.")
    if "distil" in asked and not may_distil:
        raise ModelError(
            "Distillation removes any watermark and fingerprint. Give --key to put them back, or "
            "--remove-mark to go without."
        )
    strongest = ["distil" if may_distil else "fine-prune"] * has_data + ["low-bits"]
    return [name for name in DEFENCES if name in (asked or strongest)]


class _Marks:
    """What a copy carries, so that it can be put back."""

    def __init__(self, weights: Weights, key: OwnerKey) -> None:
        self._key = key
        if key.method not in IN_WEIGHTS or not judge(weights, key).marked:
            raise ModelError("The model's weights carry no mark of this key. Check the key.")
        self._recipients = self._traced(weights)

    def _traced(self, weights: Weights) -> list[str]:
        key = self._key
        accused = Scores(Suspect(weights, key).views(), key).accused() if key.recipients else []
        return sorted(found.recipient for found in accused)

    def are_in(self, weights: Weights) -> bool:
        return judge(weights, self._key).marked and self._traced(weights) == self._recipients

    def restored(self, bench: "Bench") -> "Bench":
        if self.are_in(weights := bench.weights()):
            return bench
        for recipient in self._recipients:
            weights = mark_clear(weights, self._key, recipient=recipient)
        return bench.copy(mark_clear(weights, self._key))


def _split(bench: "Bench", names: Any, done: Sanitized, *, has_test: bool) -> None:
    from silomark.exfiltration.poison import suspicious_rows

    flags = suspicious_rows(bench)
    done.suspicious_rows = {method: names[flagged].tolist() for method, flagged in flags.items()}
    rows = np.random.default_rng(0).permutation(np.flatnonzero(~np.any([*flags.values()], axis=0)))
    if len(rows) < 10:
        raise ModelError("Defences need at least 10 rows. Give more, or leave --data out.")
    if not has_test:
        bench.test, rows = bench.train.at(rows[: len(rows) // 5]), rows[len(rows) // 5 :]
    bench.train = bench.train.at(rows)


def _defend(
    bench: "Bench",
    chosen: Sequence[str],
    budget: float,
    marks: _Marks | None,
    done: Sanitized,
    *,
    strict: bool,
    gently: bool,
) -> Weights:
    from silomark.exfiltration import retraining

    done.before = done.after = bench.quality()
    floor, queue = done.before - budget, list(chosen)
    while queue:
        name = queue.pop(0)
        # A finished model's mark is faint, and outlasts only the two mildest settings.
        steps = retraining.DEFENCES[name][-2 * gently :]
        restore = marks.restored if marks else lambda same: same
        found = retraining.strongest_within(bench, steps, floor, restore)
        if found.quality >= floor or (name == "low-bits" and not strict):
            bench, done.after = found.bench, found.quality
            done.applied.append(f"{name} {found.setting}".strip())
            continue
        cost = f"'{name}' costs {100 * (done.before - found.quality):.1f} points"
        advice = "Raise --max-loss, or give more --data, and --test rows that the model never saw."
        if strict:
            raise ModelError(f"{cost}, so nothing was written. {advice}")
        done.warnings.append(f"{cost}, and was left out. {advice}")
        queue = ["fine-prune"] * (name == "distil") + queue
    return bench.weights()
