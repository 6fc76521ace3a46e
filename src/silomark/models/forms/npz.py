"""Models saved as NumPy archives."""

import io
import zipfile
from pathlib import Path

import numpy as np

from silomark.errors import ModelError
from silomark.files import write_atomic
from silomark.models.forms.stored import Stored
from silomark.models.weights import Weights


def open_npz(path: Path) -> Stored:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return Stored({name: np.asarray(arrays[name]) for name in arrays}, _write, _write)
    except Exception:
        raise ModelError(
            f"{path} is damaged, or holds Python objects, which are never unpickled. Save each "
            "tensor as an array of numbers."
        ) from None


def _write(path: Path, weights: Weights, _: object = None) -> None:
    content = io.BytesIO()
    # Not numpy.savez, whose own arguments would clash with a tensor called "file".
    with zipfile.ZipFile(content, "w") as archive:
        for name, array in weights.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, array, allow_pickle=False)
    write_atomic(path, content.getvalue())
