"""Sites that hold arrays: `.npz` files and MNIST's IDX."""

import gzip
import math
import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pandas as pd

from silomark.data.columns import MAX_NUMBER, Column
from silomark.data.schema import Array, Schema, check_values
from silomark.errors import DataError
from silomark.files import check_unpacked, explained
from silomark.study.settings import DataSettings

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_CHANNEL_COUNTS = (1, 3, 4)


class Arrays:
    def __init__(self, path: Path, x: Array, y: Array | None, settings: DataSettings) -> None:
        if x.dtype.kind not in "biuf" or not x.size or x.ndim == 0:
            raise DataError(f"{path}: x must hold numbers, with one row for each example.")
        if y is not None and (y.shape not in ((len(x),), (len(x), 1)) or y.dtype.kind in "cV"):
            raise DataError(
                f"{path}: y has shape {y.shape}, and must hold one label for each of the "
                f"{len(x):,} rows of x. Turn one-hot labels into classes with y.argmax(1)."
            )
        self.path, self._settings = path, settings
        self.x, self.y = _channels_first(x), y
        self.row_names = np.arange(1, len(x) + 1)

    def __len__(self) -> int:
        return len(self.x)

    def shape(self) -> tuple[int, ...]:
        return self.x.shape[1:]

    def labels(self) -> Column:
        if self.y is None:
            raise DataError(
                f"{self.path} has no labels. An .npz file needs an array y, and an IDX file needs "
                "one beside it whose name has 'labels-idx1' for 'images-idx3'."
            )
        y = self.y.astype(str) if self.y.dtype.kind == "S" else self.y
        cells = pd.Series(y.reshape(-1), index=self.row_names)
        return Column(self.path, "y", cells, missing=self._settings.missing)

    def keep(self, rows: Array) -> None:
        self.x, self.row_names = self.x[rows], self.row_names[rows]
        self.y = None if self.y is None else self.y[rows]

    def inputs(self, schema: Schema) -> tuple[Array, dict[str, int]]:
        if self.shape() != schema.shape:
            raise DataError(
                f"{self.path}: each row of x has shape {self.shape()}, and the model takes "
                f"{schema.shape}. Give every file the same shape."
            )
        x = self.x
        if codes := [code for code in self._settings.missing if not isinstance(code, str)]:
            x = np.where(np.isin(x, codes), np.nan, x)
        if x.dtype.kind != "f":
            return x, {}
        if (huge := np.abs(x) > min(MAX_NUMBER, float(np.finfo(x.dtype).max))).any():
            row = self.row_names[huge.reshape(len(x), -1).any(axis=1).argmax()]
            raise DataError(
                f"{self.path}, row {row}: x is infinite or beyond {MAX_NUMBER:g}. Correct it, or "
                "use NaN for missing."
            )
        lacking = int(np.isnan(x).sum())
        return x, {"x": lacking} if lacking else {}


def _channels_first(x: Array) -> Array:
    if x.ndim in (1, 3):
        return x[:, None]
    if x.ndim == 4 and x.shape[3] in _CHANNEL_COUNTS and x.shape[1] not in _CHANNEL_COUNTS:
        return np.ascontiguousarray(x.transpose(0, 3, 1, 2))
    return x


def read_npz(path: Path, settings: DataSettings) -> Arrays:
    try:
        with explained("read", path):
            check_unpacked(path)
            with np.load(path, allow_pickle=False) as arrays:
                names = {name.lower(): name for name in arrays.files}
                if "x" not in names:
                    raise DataError(
                        f"{path} holds {', '.join(arrays.files) or 'nothing'}, and needs x and y. "
                        "Save it with numpy.savez(path, x=..., y=...)."
                    )
                y = arrays[names["y"]] if "y" in names else None
                return Arrays(path, arrays[names["x"]], y, settings)
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, MemoryError):
        raise DataError(
            f"{path} is damaged, or holds Python objects, which are never unpickled. "
            "Save arrays of numbers or strings with numpy.savez(path, x=..., y=...)."
        ) from None


def is_idx(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(("ubyte", ".idx"))


def read_idx(path: Path, settings: DataSettings) -> Arrays:
    labels = path.with_name(path.name.replace("images", "labels").replace("idx3", "idx1"))
    y = _idx_array(labels) if labels != path and labels.exists() else None
    return Arrays(path, _idx_array(path), y, settings)


def _idx_array(path: Path) -> Array:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with explained("read", path), opener(path, "rb") as file:
            zero, code, dimensions = struct.unpack(">HBB", file.read(4))
            dtype = np.dtype(_IDX_TYPES[code if zero == 0 else 0])
            shape = struct.unpack(f">{dimensions}I", file.read(4 * dimensions))
            check_values(math.prod(shape), path)
            content = file.read(math.prod(shape) * dtype.itemsize)
        return np.frombuffer(content, dtype).reshape(shape).astype(dtype.newbyteorder("="))
    except (struct.error, zlib.error, KeyError, ValueError, EOFError):
        raise DataError(f"{path} is not a whole IDX file. Copy it again.") from None
