"""Writes a first study for a set of files, and says what it decided."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from silomark.data.cells import meaning, spelling
from silomark.data.leaks import leaking_columns
from silomark.data.schema import Schema
from silomark.data.sites import read_sites
from silomark.data.sources import site_paths
from silomark.errors import DataError
from silomark.files import StrPath, refuse_existing, write_atomic
from silomark.study.loading import parse_study
from silomark.study.settings import Cell, ModelSettings, default_kind
from silomark.study.writing import study_text

_FEWEST_SITES = 3


class Draft(BaseModel):
    study: str
    sites: dict[str, int]
    """Each site's labelled rows."""
    task: str
    classes: list[Cell]
    features: dict[str, Any]
    left_out: dict[str, str]
    model: str
    notes: list[str]
    warnings: list[str]


def init(
    data: Sequence[StrPath],
    out: StrPath,
    *,
    label: str | None = None,
    owner: str | None = None,
    columns: Sequence[str] | None = None,
    positive: Sequence[Cell] | None = None,
    missing: Sequence[Cell] = (),
    missing_in: Mapping[str, Sequence[Cell]] | None = None,
    ignore: Sequence[str] = (),
    patient_id: str | None = None,
    task: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    min_sites: int | None = None,
    force: bool = False,
) -> Draft:
    """Write a commented study that runs as it is, with one site for each path in `data`."""
    out = Path(out)
    refuse_existing(out, force=force)
    paths = site_paths([Path(path).resolve() for path in data])
    if out.resolve() in paths:
        raise DataError(f"{out} is one of the data files. Choose another name for the study.")
    asked = {
        "label": label,
        "task": task,
        "columns": columns,
        "positive": _typed(positive or ()),
        "missing": _typed(missing),
        "missing_in": {name: _typed(codes) for name, codes in (missing_in or {}).items()},
        "ignore": ignore,
        "patient_id": patient_id,
        "decimal": decimal,
        "encoding": encoding,
    }
    settings: dict[str, Any] = {
        "owner": owner or "Our consortium",
        "sites": dict(zip(_site_names(paths), paths, strict=True)),
        "data": {name: value for name, value in asked.items() if value},
        "aggregation": {"min_sites": min_sites or _FEWEST_SITES},
    }
    study = parse_study(settings, source="the options")
    agreement, rows = read_sites(study)
    schema, left_out, warnings = agreement.schema, dict(agreement.left_out), []
    features = dict(schema.data.features or {})
    leaks = leaking_columns(list(rows.values()), schema)
    for name in leaks:
        # When most columns predict the label, the task is easy, and nothing has leaked.
        if 2 * len(leaks) <= len(features) + len(left_out) and len(leaks) < len(features):
            left_out[name] = "gives the label away"
        fate = "left out; restore it if" if name in left_out else "kept; remove it unless"
        warnings.append(f"'{name}' gives the label away. It was {fate} it is known beforehand.")
    sizes = {site: len(site_rows.x) for site, site_rows in rows.items()}
    kind = default_kind(schema.shape)
    decided = {
        "sites": {site: _relative(path, out) for site, path in study.sites.items()},
        "data": schema.data.model_copy(update=_image_size(schema, paths)),
        "model": ModelSettings(kind=kind),
    }
    write_atomic(out, study_text(study.model_copy(update=decided), left_out).encode())
    notes = list(agreement.notes)
    if cells := sum(sum(site_rows.missing.values()) for site_rows in rows.values()):
        notes.append(f"{cells:,} missing cells will get their column's pooled mean.")
    if unlabelled := sum(site_rows.unlabelled for site_rows in rows.values()):
        notes.append(f"{unlabelled:,} rows have no label, and will be left out.")
    return Draft(
        study=str(out),
        sites=sizes,
        task=str(schema.data.task),
        classes=list(schema.answers),
        features={name: kind for name, kind in features.items() if name not in left_out},
        left_out=left_out,
        model=kind,
        notes=notes,
        warnings=warnings,
    )


def _typed(values: Sequence[Cell]) -> list[Cell]:
    return [spelling(value, meaning(value)) for value in values]


def _image_size(schema: Schema, paths: Sequence[Path]) -> dict[str, Any]:
    return {"image_size": schema.shape[1:]} if any(path.is_dir() for path in paths) else {}


def _relative(path: Path, study: Path) -> Path:
    try:
        return Path(os.path.relpath(path, study.resolve().parent))
    except ValueError:  # On another drive.
        return path


def _site_names(paths: Sequence[Path]) -> list[str]:
    """Name each site by the part of its path that the others do not share."""
    if len(set(paths)) < len(paths):
        raise DataError("A file is named twice. Each site needs its own.")
    for depth in range(min(len(path.parts) for path in paths)):
        parts = [[path, *path.parents][depth] for path in paths]
        pieces = [(part.name if part.is_dir() else part.stem).split(".") for part in parts]
        shared = set(pieces[0]).intersection(*pieces) if len(paths) > 1 else set()
        names = ["-".join(piece for piece in own if piece not in shared) for own in pieces]
        names = [re.sub(r"\W+", "-", name)[:60].strip("-") for name in names]
        if all(names) and len({name.casefold() for name in names}) == len(names):
            return names
    return [f"site-{number}" for number in range(1, len(paths) + 1)]
