"""Models saved as NumPy archives."""

import io
import zipfile
from pathlib import Path

import numpy as np

from silomark.errors import ModelError
from silomark.files import check_unpacked, write_atomic
from silomark.models.forms.stored import Stored
from silomark.models.weights import Weights


def is_npz(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return all(name.endswith(".npy") for name in archive.namelist())


def open_npz(path: Path) -> Stored:
    check_unpacked(path)
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return Stored(dict(arrays), _write)
    except Exception:
        raise ModelError(
            f"{path} is damaged, or holds Python objects, which are never unpickled. Save each "
            "tensor as an array of numbers."
        ) from None


def _write(path: Path, weights: Weights) -> None:
    content = io.BytesIO()
    # Not numpy.savez, whose own arguments would clash with a tensor called "file".
    with zipfile.ZipFile(content, "w") as archive:
        for name, array in weights.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, array, allow_pickle=False)
    write_atomic(path, content.getvalue())
