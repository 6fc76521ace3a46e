"""Verifies and traces suspect models. It imports torch only for checkpoints and sample rows."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from silomark.errors import OwnerKeyError
from silomark.files import StrPath, explained, read_bounded, refuse_existing, write_atomic
from silomark.models.forms import open_model
from silomark.models.forms.stored import Stored
from silomark.models.weights import ModelLike, Weights, digest
from silomark.watermark.key import IN_WEIGHTS, OwnerKey
from silomark.watermark.key_file import as_key
from silomark.watermark.suspect import Importance, Suspect
from silomark.watermark.tracing import Evidence, Scores
from silomark.watermark.verdict import Verdict, judge

if TYPE_CHECKING:
    from silomark.jobs.predictor import Data
    from silomark.jobs.querying import Examination
    from silomark.models.building import Builder

Suspected: TypeAlias = Any
"""A model's file or folder, a `state_dict`, a module, a function, an `Endpoint` or `Answers`."""
_MAX_COMMITMENT_BYTES = 1 << 20


@dataclass(frozen=True)
class Tracing:
    accused: tuple[Evidence, ...]
    """Strongest first. Empty when the evidence is short."""
    recipients: int
    tests: int
    skipped: tuple[str, ...]


def verify(
    model: Suspected,
    key: OwnerKey | StrPath,
    *,
    reference: "ModelLike | None" = None,
    data: "Data | None" = None,
    builder: "str | Builder | None" = None,
    by_queries: bool = False,
    send_samples: bool = False,
    report: StrPath | None = None,
    commitment: StrPath | None = None,
    passphrase: str | None = None,
    force: bool = False,
) -> Verdict:
    """Judge whether a model file or folder, a `state_dict` or a module carries the key's mark.

    `reference` is the unmarked model that the key was made for, and `data` holds sample rows.
    `report` is a page for a judge, and `commitment` the published file that the key must match.

    A black-box mark is also read from a function, an `Endpoint` or exported queries' `Answers`.
    `by_queries` reads a study's triggers from a file, in place of its weights.
    """
    if report is not None:
        refuse_existing(Path(report), force=force)
    opened = as_key(key, passphrase)
    if commitment is not None:
        _check_commitment(opened, Path(commitment))
    if by_queries or not _in_weights(model, opened):
        exam = _examination(model, opened, reference, data, builder, send_samples)
        stored, start, verdict = exam.stored, None, exam.verdict()
    else:
        stored, start = open_model(model), reference_for(reference, key, opened)
        verdict = judge(_suspect(stored, opened, start, data, builder), opened)
    if report is not None:
        from silomark.report.pages import verdict_page

        page = verdict_page(
            verdict,
            commitment_text=opened.commitment_text(),
            published=Path(commitment).name if commitment else None,
            hashes=_hashes(model, stored) if stored else {},
            with_reference=start is not None,
            with_rows=data is not None,
        )
        write_atomic(Path(report), page.encode())
    return verdict


def trace(
    model: Suspected,
    key: OwnerKey | StrPath,
    *,
    reference: "ModelLike | None" = None,
    data: "Data | None" = None,
    builder: "str | Builder | None" = None,
    by_queries: bool = False,
    send_samples: bool = False,
    passphrase: str | None = None,
) -> Tracing:
    """Name the recipients whose copies a model was made from. The arguments are `verify`'s."""
    opened = as_key(key, passphrase)
    opened.seed("fingerprint")  # A judge's key is refused before any work.
    if not opened.recipients:
        raise OwnerKeyError(
            "This key has fingerprinted no copy, so there is nobody to trace. Train with "
            "fingerprints on, or hand out copies with mark --recipient."
        )
    if by_queries or not _in_weights(model, opened):
        if opened.method in IN_WEIGHTS:
            raise OwnerKeyError(
                "This key's fingerprints lie in the weights. Give the model's file."
            )
        accused = _examination(model, opened, reference, data, builder, send_samples).accused()
        return Tracing(tuple(accused), len(opened.recipients), len(opened.recipients), ())
    suspect = _suspect(
        open_model(model), opened, reference_for(reference, key, opened), data, builder
    )
    scores = Scores(suspect.views(), opened)
    if not (accused := scores.accused()) and not suspect.can_be_cleared:
        raise suspect.cannot_tell()
    return Tracing(tuple(accused), len(opened.recipients), scores.tests, suspect.skipped)


def _in_weights(model: Any, key: OwnerKey) -> bool:
    is_weights = isinstance(model, str | os.PathLike | Mapping) or hasattr(model, "state_dict")
    return is_weights and key.method in IN_WEIGHTS


def _examination(model: Any, *given: Any) -> "Examination":
    from silomark.jobs.querying import Examination

    return Examination(model, *given)


def reference_for(
    given: "ModelLike | None", source: OwnerKey | StrPath, key: OwnerKey
) -> Stored | None:
    """The reference that was given, or else the starting model that a run keeps by its key."""
    if given is not None:
        return open_model(given)
    beside = None if isinstance(source, OwnerKey) else Path(source).with_name("start.safetensors")
    start = open_model(beside) if beside and beside.exists() else None
    return start if start and digest(start.weights) == key.start_model else None


def _suspect(
    stored: Stored,
    key: OwnerKey,
    start: Stored | None,
    data: "Data | None",
    builder: "str | Builder | None",
) -> Suspect:
    importance: Importance | None = None
    if data is not None:
        from silomark.jobs.predictor import Predictor
        from silomark.training.card import ModelCard

        metadata = stored.metadata | (start.metadata if start else {})
        predictor = Predictor(ModelCard.read(metadata, "The suspect, like any reference,"), builder)

        def importance(located: Weights) -> Weights:
            return predictor.important_weights(stored.weights, located, data)

    return Suspect(stored.weights, key, start.weights if start else None, importance)


def _check_commitment(key: OwnerKey, path: Path) -> None:
    if key.commitment.encode() not in read_bounded(path, _MAX_COMMITMENT_BYTES, "a commitment"):
        raise OwnerKeyError(
            f"The key does not match the commitment in {path}: it is not the key that was "
            "committed to. Check both files."
        )


def _hashes(model: ModelLike, stored: Stored) -> dict[str, str]:
    if not isinstance(model, str | os.PathLike):
        return {"The tensors": digest(stored.weights)}
    hashes = {}
    for path in stored.files or [Path(model)]:
        with explained("read", path), path.open("rb") as file:
            hashes[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return hashes
