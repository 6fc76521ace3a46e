"""Opens a site's data in any form, and encodes it by the schema."""

import hashlib
from pathlib import Path

import numpy as np

from silomark.data.arrays import Arrays, is_idx, read_idx, read_npz
from silomark.data.columns import Column
from silomark.data.images import IMAGE_SUFFIXES, Images
from silomark.data.schema import Array, Rows, Schema
from silomark.data.table_files import read_table
from silomark.data.tables import Table
from silomark.errors import DataError, StudyError, nearest
from silomark.study.settings import DataSettings

Source = Table | Arrays | Images

_EXPORT_SUFFIXES = (".csv", ".tsv", ".data", ".xlsx", ".xlsm", ".parquet", ".npz")


def site_paths(named: list[Path]) -> list[Path]:
    """The sites that the user means: one folder of exports stands for the files in it."""
    if len(named) == 1 and named[0].is_dir():
        files = sorted(path for path in named[0].iterdir() if not path.name.startswith((".", "~$")))
        return [path for path in files if path.suffix.lower() in _EXPORT_SUFFIXES] or named
    return named


def open_source(path: Path, settings: DataSettings) -> Source:
    if not path.exists():
        beside = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
        raise DataError(f"{path} does not exist. Check the path.{nearest(path.name, beside)}")
    if path.is_dir() or path.suffix.lower() in IMAGE_SUFFIXES:
        return Images(path, settings)
    if path.suffix.lower() == ".npz":
        return read_npz(path, settings)
    if is_idx(path):
        return read_idx(path, settings)
    if settings.label is None:
        raise StudyError(
            f"{path} is read as a table, which needs the column to predict: set 'label' under "
            "[data] (or --label). A model trained on arrays takes .npz, IDX or image files."
        )
    return read_table(path, settings)


def drop_unlabelled(source: Source) -> int:
    """Leave out the rows that have no label, and count them."""
    labelled = source.labels().present()
    if not labelled.any():
        raise DataError(f"{source.path} has no row with a label. Check the label's column.")
    if not labelled.all():
        source.keep(labelled)
    return int((~labelled).sum())


def encode(source: Source, schema: Schema, *, labelled: bool, unlabelled: int = 0) -> Rows:
    if isinstance(source, Table) != (schema.form == "table"):
        wanted = "a table" if schema.form == "table" else "arrays or images"
        raise DataError(f"{source.path} is of another kind than the model's data, {wanted}.")
    x, missing = source.inputs(schema)
    if not labelled:
        return Rows(x, None, source.row_names, missing=missing)
    y = _targets(source.labels(), schema)
    patients = None
    if isinstance(source, Table) and schema.data.patient_id:
        patients = _patients(source.column(schema.data.patient_id))
    return Rows(x, y, source.row_names, patients, missing, unlabelled)


def _targets(labels: Column, schema: Schema) -> Array:
    if not schema.data.classes:
        return labels.numbers()
    outputs: Array = np.array(schema.class_outputs())
    return outputs.take(labels.positions_in(schema.data.classes, "'classes'"))


def _patients(ids: Column) -> Array:
    """A number for each patient that is the same in every file."""
    if not (present := ids.present()).all():
        raise ids.fault(~present, "the patient is not named. Fill the cell in, or drop the row.")
    digests = b"".join(
        hashlib.blake2b(repr(meant).encode(), digest_size=8).digest() for meant in ids.distinct[1]
    )
    numbers: Array = np.frombuffer(digests, "<u8")[ids.distinct[0]]
    return numbers
