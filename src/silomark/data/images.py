"""Sites that hold a folder of images, with a subfolder for each class."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageOps

from silomark.data.columns import Column
from silomark.data.schema import Array, Schema, check_values
from silomark.errors import DataError
from silomark.study.settings import DataSettings

IMAGE_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_DEFAULT_LONGEST_SIDE = 128
_SAMPLED_FILES = 200


class Images:
    def __init__(self, path: Path, settings: DataSettings) -> None:
        self.path, self._settings = path, settings
        self._root = path if path.is_dir() else path.parent
        files = [path] if path.is_file() else [f for top in path.iterdir() for f in _within(top)]
        names = [file.relative_to(self._root) for file in files]
        self.row_names = np.array(sorted(name.as_posix() for name in names if _is_image(name)))
        if not len(self):
            raise DataError(
                f"{path} holds no images ({', '.join(sorted(IMAGE_SUFFIXES))}). Name a file of "
                "data, or a folder with a subfolder of images for each class."
            )

    def __len__(self) -> int:
        return len(self.row_names)

    def shape(self) -> tuple[int, ...]:
        """The channels and size that suit these files."""
        sizes, channels = [], 1
        for name in self.row_names[:: math.ceil(len(self) / _SAMPLED_FILES)]:
            with _opened(self._root / name) as image:
                sizes.append((image.height, image.width))
                channels = max(channels, 1 if Image.getmodebase(image.mode) == "L" else 3)
        if size := self._settings.image_size:
            return channels, size[0], size[-1]
        usual = max(sizes, key=sizes.count)
        shrink = min(1, _DEFAULT_LONGEST_SIDE / max(usual))
        return channels, *(max(1, round(side * shrink)) for side in usual)

    def labels(self) -> Column:
        parts = [name.split("/") for name in self.row_names.tolist()]
        if loose := next((p[0] for p in parts if len(p) == 1), None):
            raise DataError(f"{self._root / loose} has no class. Move it into its class's folder.")
        if {p[0].lower() for p in parts if len(p) > 2} >= {"train", "test"}:
            raise DataError(
                f"{self.path} is split into train and test. Name its train folder instead."
            )
        return Column(self.path, "folder", pd.Series([p[0] for p in parts], index=self.row_names))

    def keep(self, rows: Array) -> None:
        self.row_names = self.row_names[rows]

    def inputs(self, schema: Schema) -> tuple[Array, dict[str, int]]:
        if len(schema.shape) != 3 or schema.shape[0] not in (1, 3):
            raise DataError(f"{self.path} holds images, and the model takes {schema.shape}.")
        check_values(len(self) * math.prod(schema.shape), self.path)
        return np.stack([_pixels(self._root / name, schema.shape) for name in self.row_names]), {}


def _within(top: Path) -> Iterator[Path]:
    return top.rglob("*") if top.is_dir() else iter([top])


def _is_image(name: Path) -> bool:
    hidden = any(part.startswith((".", "__MACOSX")) for part in name.parts)
    return name.suffix.lower() in IMAGE_SUFFIXES and not hidden


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(f"{path} cannot be read as an image ({error}). Remove it.") from None


def _pixels(path: Path, shape: tuple[int, ...]) -> Array:
    """Values from 0 to 255, channels first."""
    channels, height, width = shape
    with _opened(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        # Converted to 8 bits, a 16-bit scan would be clipped to white.
        deep = image.mode.startswith("I")
        converted = image.convert("F" if deep else "L" if channels == 1 else "RGB")
        pixels = np.asarray(converted.resize((width, height), Image.Resampling.BILINEAR))
    if deep:
        pixels = (pixels / 257).astype(np.float16)
    return np.broadcast_to(np.atleast_3d(pixels).transpose(2, 0, 1), shape)
