"""A privacy risk assessment of a trained model."""

import os
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from silomark.errors import DataError, ModelError
from silomark.files import (
    StrPath,
    csv_text,
    refuse_existing,
    refuse_report,
    write_atomic,
)
from silomark.jobs.benches import Labelled, open_bench, read_foreign
from silomark.models.building import Builder
from silomark.report.pages import write_report_pair
from silomark.risk import membership
from silomark.risk.attributes import infer_attributes
from silomark.risk.inversion import invert
from silomark.risk.reading import read_results
from silomark.risk.results import Audit
from silomark.risk.shadows import infer_property, measure_memorisation, train_shadows
from silomark.risk.targets import Estimator, Network, Target
from silomark.training.bench import Examples

MOST_ROWS = 10_000
_FEWEST_ROWS = 10
_MOST_LISTED = 100


def audit(
    model: Any,
    members: Any,
    non_members: Any,
    out: StrPath,
    *,
    label: str | None = None,
    sensitive: Sequence[str] = (),
    epsilon: float | None = None,
    shadows: int = 16,
    builder: str | Builder | None = None,
    force: bool = False,
    on_model: Callable[[int, int], None] = lambda done, total: None,
) -> Audit:
    """Attack a model's file, a module or a fitted estimator, and write `audit.html` and `.json`.

    Each data is a file, a DataFrame, `(x, y)` or a dataset. `exposed-rows.csv` stays at the site.
    """
    exposed = Path(out) / "exposed-rows.csv"
    refuse_existing(exposed, force=force)
    refuse_report(Path(out), "audit", force=force)
    if not 4 <= shadows <= 1000:
        raise ModelError("Use 4 to 1,000 shadow models.")
    target, read, stated = _open(model, [members, non_members], builder, label)
    (inside, names), (outside, _) = map(_sampled, read)
    count, epsilon = len(inside.y), stated if epsilon is None else epsilon
    if min(count, len(outside.y)) < _FEWEST_ROWS:
        raise DataError(f"An audit needs at least {_FEWEST_ROWS} members and as many non-members.")

    rows = Examples.joined([inside, outside])
    outputs = target.checked_outputs(rows.x)
    attributes = infer_attributes(target, inside, outside, sensitive)
    trained = train_shadows(target, rows, target.loss(inside), shadows // 2 * 2, on_model)
    scores = membership.attack_scores(trained, outputs, rows.y)
    found, inversion = membership.strongest(scores, count, epsilon), invert(target, inside, outside)
    report = Audit(
        members=count,
        non_members=len(outside.y),
        epsilon=epsilon,
        membership=found,
        attributes=attributes,
        inversion=inversion,
        property=infer_property(trained),
        memorisation=measure_memorisation(trained),
        warnings=_warnings(inside, outside),
        **read_results(found, attributes, inversion, epsilon),
    )
    own, others = scores[found.attack][:count], np.sort(scores[found.attack][count:])
    order = np.argsort(-own)[:_MOST_LISTED]
    beaten = (np.searchsorted(others, own[order]) / len(others)).round(4)
    table = [("row", "share_of_non_members_below"), *zip(names[order], beaten, strict=True)]
    write_atomic(exposed, csv_text(table).encode(), private=True)
    write_report_pair(Path(out), "audit", report)
    return report


def _sampled(read: Labelled) -> Labelled:
    rows = np.random.default_rng(0).permutation(len(read.names))[:MOST_ROWS]
    return Labelled(read.examples.at(rows), read.names[rows])


def _warnings(inside: Examples, outside: Examples) -> list[str]:
    count, seen = len(inside.y), {row.tobytes() for row in inside.x}
    shared = np.mean([row.tobytes() in seen for row in outside.x])
    return [
        "Members and non-members differ even without the model, so the figures may be "
        "off. Draw both from the same patients."
    ] * membership.differ(Examples.joined([inside, outside]), count) + [
        f"{shared:.0%} of the non-members equal a member, which hides risk. Check the files."
    ] * bool(shared > 0.1)


def _open(
    model: Any, datas: list[Any], builder: str | Builder | None, label: str | None
) -> tuple[Target, list[Labelled], float | None]:
    is_file = isinstance(model, str | os.PathLike)
    if is_file and zipfile.is_zipfile(model):
        from silomark.risk.loading import load_estimator  # Slow to import.

        model, is_file = load_estimator(Path(model)), False
    if is_file or isinstance(model, nn.Module):
        bench, read, card = open_bench(model, datas, builder, label)
        return Network(bench), read, card.epsilon if card else None
    if not hasattr(model, "predict") or not hasattr(model, "n_features_in_"):
        raise ModelError("Give a model's file, an nn.Module, or a fitted scikit-learn estimator.")
    classes, columns = (
        list(np.asarray(getattr(model, name, [])).tolist())
        for name in ("classes_", "feature_names_in_")
    )
    schema, read = read_foreign(datas, label, classes=classes or None, columns=columns)
    is_private = type(model).__module__.startswith("silomark.")
    return Estimator(model, schema), read, model.epsilon if is_private else None
