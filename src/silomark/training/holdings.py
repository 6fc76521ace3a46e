"""A site's examples, split and served in batches."""

import hashlib
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

from silomark.data.scaling import Scaling, moments
from silomark.data.schema import Array, Rows, Schema
from silomark.data.splitting import split, units_of
from silomark.errors import DataError

Batch = tuple[torch.Tensor, torch.Tensor]


class Holding(ABC):
    """`train` and `test` hold the positions of the rows on each side of the split."""

    def __init__(self, site: str, rows: int, patients: Array | None, schema: Schema, seed: int):
        self.schema, self.patients = schema, patients
        self.missing: dict[str, int] = {}
        self.unlabelled = 0
        self.train, self.test = split(
            rows, patients, share=schema.data.test_share, seed=seed, site=site
        )
        if not len(self.train):
            raise DataError(
                f"Site '{site}' has no rows left to train on. Add patients, or change the seed."
            )

    @abstractmethod
    def batch(self, positions: Array, scaling: Scaling | None) -> Batch: ...

    @abstractmethod
    def labels(self, positions: Array) -> Array: ...

    @abstractmethod
    def moments(self) -> list[int]:
        """The training rows' sums, from which `Scaling` follows."""

    @abstractmethod
    def digest(self) -> str:
        """Changes when the data does."""

    def units(self, positions: Array) -> tuple[Array, Array]:
        return units_of(positions if self.patients is None else self.patients[positions])

    def class_counts(self) -> list[int]:
        counts = np.bincount(self.labels(self.train), minlength=self.schema.outputs)
        return list(map(int, counts))


class RowHolding(Holding):
    def __init__(self, site: str, rows: Rows, schema: Schema, seed: int) -> None:
        super().__init__(site, len(rows.x), rows.patients, schema, seed)
        self._x, self._y = np.ascontiguousarray(rows.x), np.asarray(rows.y)
        self.missing, self.unlabelled = rows.missing, rows.unlabelled

    def raw(self, positions: Array) -> tuple[Array, Array]:
        return self._x[positions], self._y[positions]

    def batch(self, positions: Array, scaling: Scaling | None) -> Batch:
        x, y = self.raw(positions)
        if scaling is not None:
            x, y = scaling.inputs(x), y if self.schema.answers else scaling.targets(y)
        return torch.from_numpy(x), torch.from_numpy(y)

    def labels(self, positions: Array) -> Array:
        labels: Array = self._y[positions]
        return labels

    def moments(self) -> list[int]:
        return moments(self._x, self._y, self.train, self.schema)

    def digest(self) -> str:
        hashed = hashlib.sha256()
        for array in (self._x, self._y, self.train):
            hashed.update(np.ascontiguousarray(array).data)
        return hashed.hexdigest()


class DatasetHolding(Holding):
    """The user's own dataset of (input, label) pairs, which are used as they are."""

    def __init__(self, site: str, dataset: Dataset[Any], schema: Schema, seed: int) -> None:
        super().__init__(site, dataset_length(site, dataset), None, schema, seed)
        self._site, self._dataset = site, dataset

    def batch(self, positions: Array, scaling: Scaling | None) -> Batch:
        x, y = collate(self._site, self._dataset, positions)
        if not (x.isfinite().all() and y.isfinite().all()):
            raise DataError(
                f"The dataset of '{self._site}' holds NaN or infinity. Impute it first."
            )
        if not self.schema.answers:
            return x, y.float()
        if y.min() < 0 or y.max() >= self.schema.outputs or (y != y.long()).any():
            raise DataError(
                f"The dataset of '{self._site}' has a label that is not a whole number from 0 to "
                f"{self.schema.outputs - 1}. Number the classes from 0, one for each model output."
            )
        return x, y.long()

    def labels(self, positions: Array) -> Array:
        batches = np.array_split(positions, len(positions) // 256 + 1)
        return np.concatenate([self.batch(batch, None)[1].numpy() for batch in batches])

    def moments(self) -> list[int]:
        return []

    def digest(self) -> str:
        # Reading every example could take as long as training, and may be random by design.
        return str(len(self.train) + len(self.test))


def dataset_length(site: str, dataset: Any) -> int:
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__") or not len(dataset):
        raise DataError(f"Site '{site}' needs a non-empty Dataset that can be indexed.")
    return len(dataset)


def collate(site: str, dataset: Dataset[Any], positions: Array) -> Batch:
    batch = default_collate([dataset[position] for position in positions.tolist()])
    is_pair = isinstance(batch, list) and len(batch) == 2 and all(map(torch.is_tensor, batch))
    if not is_pair or batch[1].numel() != len(positions):
        raise DataError(f"Each item of the dataset of '{site}' must be (input tensor, one label).")
    return batch[0], batch[1].reshape(-1)
