"""A trained model, rebuilt from its card, and rows prepared for it."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
import torch

from silomark.data.arrays import Arrays
from silomark.data.scaling import Scaling, moments
from silomark.data.schema import Array, Rows
from silomark.data.sources import Source, encode, open_source
from silomark.data.table_files import frame_table
from silomark.errors import ModelError
from silomark.files import StrPath
from silomark.models.building import Builder, build
from silomark.models.forms import unwrapped
from silomark.models.forms.stored import Stored, in_safetensors
from silomark.models.weights import Weights, read_model, to_state_dict
from silomark.study.loading import parse_section
from silomark.study.settings import BUILT_IN_MODELS, DataSettings
from silomark.training.card import ModelCard
from silomark.training.importance import BATCH_ROWS, SAMPLE_ROWS, important, sensitivities
from silomark.training.loop import choose_device, infer, scoring_batches

Data: TypeAlias = StrPath | pd.DataFrame | np.ndarray


def open_data(data: Data, settings: DataSettings) -> Source:
    if isinstance(data, pd.DataFrame):
        return frame_table(Path("the DataFrame"), data, settings)
    if isinstance(data, np.ndarray):
        return Arrays(Path("the array"), data, None, settings)
    return open_source(Path(data), settings)


class Predictor:
    def __init__(self, card: ModelCard, builder: str | Builder | None) -> None:
        self.card, self.schema, self.scaling = card, card.inputs, card.scaling
        kind = builder or card.model.kind
        if kind is None or (builder is None and kind not in BUILT_IN_MODELS):
            raise ModelError(
                "This is a custom model, and code that a file names is never run unasked. "
                f"If you trust it, pass --builder {kind or 'package.module:function'}."
            )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.model = build(kind, self.schema.shape, self.schema.outputs, card.model.hidden)

    def open(self, data: Data, **reading: str | None) -> Source:
        chosen = {name: value for name, value in reading.items() if value is not None}
        return open_data(data, parse_section(DataSettings, self.schema.data.model_dump() | chosen))

    def inputs(self, rows: Rows, batches: Iterable[Array]) -> Iterator[torch.Tensor]:
        scale = self.scaling.inputs if self.scaling else np.ascontiguousarray
        return (torch.from_numpy(scale(rows.x[batch])) for batch in batches)

    def important_weights(self, weights: Weights, located: Weights, data: Data) -> Weights:
        """Mask the `located` weights that matter most on sample rows, using whatever fits."""
        own = {unwrapped(name): (name, t.shape) for name, t in self.model.state_dict().items()}
        fitting = {
            own[unwrapped(name)][0]: array
            for name, array in [*weights.items(), *located.items()]
            if unwrapped(name) in own and own[unwrapped(name)][1] == array.shape
        }
        self.model.load_state_dict(to_state_dict(fitting), strict=False)
        source = self.open(data)
        source.keep(np.arange(len(source)) % -(-len(source) // SAMPLE_ROWS) == 0)
        rows = encode(source, self.schema, labelled=False)
        positions = np.arange(len(rows.x))
        if self.schema.form != "dataset":
            # From the sample itself: a suspect's own metadata is the thief's to write.
            sums = moments(rows.x, np.zeros(len(positions)), positions, self.schema)
            self.scaling = Scaling.from_moments(sums, self.schema)
        batches = np.array_split(positions, -(-len(positions) // BATCH_ROWS))
        masks = important(sensitivities(self.model, self.inputs(rows, batches)))
        return {
            name: masks.get(name, np.ones(array.shape, bool)) for name, array in located.items()
        }


class Trained(Predictor):
    def __init__(self, model: StrPath | Stored, builder: str | Builder | None, device: str) -> None:
        is_open = isinstance(model, Stored)
        stored = model if isinstance(model, Stored) else in_safetensors(*read_model(model))
        weights, metadata, path = stored.weights, stored.metadata, "The file" if is_open else model
        super().__init__(ModelCard.read(metadata, path), builder)
        if self.scaling is None and self.schema.form != "dataset":
            raise ModelError(f"{path} is an untrained starting model. Use a site's copy.")
        try:
            self.model.load_state_dict(to_state_dict(weights))
        except RuntimeError as error:
            raise ModelError(f"{path} does not fit the model that was built: {error}") from None
        self.model.to(choose_device(device))
        self.units = self.scaling or Scaling(mean=(), gain=())

    def outputs(self, rows: Rows) -> Array:
        inputs = self.inputs(rows, scoring_batches(np.arange(len(rows.x)), self.schema.shape))
        outputs = infer(self.model, inputs, classifies=bool(self.schema.answers))
        if not np.isfinite(outputs).all():
            raise ModelError("The model answers NaN. Check the rows for absurdly large values.")
        return outputs
