"""Puts a model and rows on a bench: from a file and data, from a module, or from a study."""

import copy
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.utils.data import Dataset

from silomark.data.agreeing import agree
from silomark.data.arrays import Arrays
from silomark.data.schema import Array, Schema
from silomark.data.sources import Source, drop_unlabelled, encode
from silomark.data.tables import Table
from silomark.errors import DataError, StudyError
from silomark.jobs.predictor import Trained, open_data
from silomark.jobs.preparing import Prepared, output_width
from silomark.models.building import Builder
from silomark.models.forms.stored import Stored
from silomark.study.loading import parse_section
from silomark.study.settings import DataSettings
from silomark.training.bench import Bench, Examples
from silomark.training.card import ModelCard
from silomark.training.holdings import RowHolding, collate, dataset_length
from silomark.training.learner import summed
from silomark.training.loop import choose_device


class Labelled(NamedTuple):
    examples: Examples
    names: Array
    """Each row's number in its file."""


def _source(data: Any, settings: DataSettings) -> Source:
    """Also takes `(x, y)`, and a torch dataset."""
    if isinstance(data, Dataset):
        data = collate("the data", data, np.arange(dataset_length("the data", data)))
    if not isinstance(data, tuple | list):
        return open_data(data, settings)
    x, y = data
    if isinstance(x, pd.DataFrame):
        return open_data(x.assign(**{settings.label or "y": np.asarray(y)}), settings)
    return Arrays(Path("the arrays"), np.asarray(x), np.asarray(y), settings)


def _labelled(source: Source, schema: Schema) -> Labelled:
    drop_unlabelled(source)
    rows = encode(source, schema, labelled=True)
    return Labelled(Examples(rows.x, np.asarray(rows.y)), rows.names)


def read_foreign(
    datas: Sequence[Any],
    label: str | None,
    *,
    classes: Sequence[Any] | None,
    columns: Sequence[str] | None = None,
) -> tuple[Schema, list[Labelled]]:
    """Rows for a model that has no card. A table gives all its columns, or those named."""
    is_pair = isinstance(datas[0], tuple | list)
    known = {"task": "classification" if classes else "regression", "classes": classes}
    settings = parse_section(DataSettings, known | {"label": label or ("y" if is_pair else None)})
    sources = [_source(data, settings) for data in datas]
    if isinstance(first := sources[0], Table):
        names = columns or [n for n in first.names if n and n != first.labels().name]
        chosen = agree(sources, settings).schema.data.features or {}
        kinds = {name: chosen.get(first.column(name).name, "number") for name in names}
        settings = settings.model_copy(update={"features": kinds})
    schema = agree(sources, settings).schema
    return schema, [_labelled(source, schema) for source in sources]


def open_bench(
    model: Any, datas: Sequence[Any], builder: str | Builder | None, label: str | None = None
) -> tuple[Bench, list[Labelled], ModelCard | None]:
    """The first data is the bench's training rows, and the last its test rows."""
    if isinstance(model, str | os.PathLike | Stored):
        trained = Trained(model, builder, "auto")
        read = [_labelled(_source(data, trained.schema.data), trained.schema) for data in datas]
        rows = read[0].examples, read[-1].examples
        return Bench(trained.model, trained.schema, trained.scaling, *rows), read, trained.card
    if not isinstance(model, nn.Module):
        raise DataError("Give a model's file, or an nn.Module.")
    model = copy.deepcopy(model).cpu()
    schema, read = _for_module(model, datas, label)
    model.to(choose_device("auto"))
    return Bench(model, schema, None, read[0].examples, read[-1].examples), read, None


def _for_module(
    model: nn.Module, datas: Sequence[Any], label: str | None
) -> tuple[Schema, list[Labelled]]:
    """A bare module takes its inputs as they are, a table's in the file's order."""
    schema, read = read_foreign(datas, label, classes=None)
    if schema.form == "table":
        if any(kinds for _, kinds in schema.features):
            raise DataError("A bare module takes numbers only. Encode the categories first.")
        order = list(map([n for n, _ in schema.features].index, schema.data.features or {}))
        read = [Labelled(Examples(x[:, order], y), names) for (x, y), names in read]
    labels = np.concatenate([one.examples.y for one in read])
    width = output_width(model, torch.from_numpy(_as_inputs(read[0].examples.x[:2])))
    classes = tuple(range(max(2, width))) if width > 1 or set(labels) <= {0, 1} else None
    if classes and not np.isin(labels, classes).all():
        raise DataError(f"Number the labels from 0 to {len(classes) - 1}, as the model's outputs.")
    kind = np.int64 if classes else np.float32
    read = [Labelled(Examples(_as_inputs(x), y.astype(kind)), names) for (x, y), names in read]
    return Schema(form="dataset", shape=schema.shape, data=DataSettings(classes=classes)), read


def _as_inputs(x: Array) -> Array:
    if x.dtype.kind == "f" and np.isnan(x).any():
        raise DataError("A bare module cannot take missing values. Impute them first.")
    return x if x.dtype == np.int64 else x.astype(np.float32)


def site_examples(prepared: Prepared) -> tuple[list[Examples], Examples]:
    """Each site's training rows, and all the test rows."""
    holdings = [one for one in prepared.holdings.values() if isinstance(one, RowHolding)]
    test = Examples.joined([Examples(*one.raw(one.test)) for one in holdings])
    if not len(test.y):
        raise StudyError("The study has no test rows to measure a cost on. Add rows.")
    return [Examples(*one.raw(one.train)) for one in holdings], test


def study_bench(prepared: Prepared) -> Bench:
    """The study's starting model, with all sites' rows pooled."""
    learners = [prepared.learner(site) for site in prepared.holdings]
    learners[0].adopt(summed([learner.statistics() for learner in learners]))
    parts, test = site_examples(prepared)
    model = copy.deepcopy(prepared.model).to(choose_device(prepared.study.training.device))
    rows = Examples.joined(parts), test
    return Bench(model, prepared.schema, learners[0].scaling, *rows, prepared.study.seed)


def study_steps(prepared: Prepared, bench: Bench) -> int:
    """About as many steps as the study's own training takes."""
    settings = prepared.study.training
    return max(300, bench.steps_in(settings.rounds * settings.local_epochs))
