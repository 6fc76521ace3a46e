"""What a model file carries besides its weights, so that it can predict by itself."""

import json
from collections.abc import Mapping
from typing import Literal, Self

from silomark.data.scaling import Scaling
from silomark.data.schema import Schema
from silomark.errors import ModelError
from silomark.study.settings import ModelSettings, Section, Study

_METADATA_KEY = "silomark"


class ModelCard(Section):
    version: Literal[1] = 1
    model: ModelSettings
    """Its `kind` is None for a module that was handed over in Python."""
    inputs: Schema
    scaling: Scaling | None
    """None in the starting model, and for datasets, which are used as they are."""
    epsilon: float | None = None

    @classmethod
    def of(cls, kind: str | None, study: Study, schema: Schema, scaling: Scaling | None) -> Self:
        for_new_rows = schema.data.model_copy(update={"patient_id": None})
        return cls(
            model=ModelSettings(kind=kind, hidden=study.model.hidden),
            inputs=schema.model_copy(update={"data": for_new_rows}),
            scaling=scaling,
            epsilon=study.privacy.epsilon if study.privacy else None,
        )

    def metadata(self) -> dict[str, str]:
        return {"format": "pt", _METADATA_KEY: self.model_dump_json()}

    @classmethod
    def read(cls, metadata: Mapping[str, str], source: object) -> Self:
        if _METADATA_KEY not in metadata:
            raise ModelError(
                f"{source} does not say what the model is or how to prepare its inputs. Use a "
                "model from a run: sites/NAME/model.safetensors."
            )
        try:
            return cls.model_validate(json.loads(metadata[_METADATA_KEY]))
        except (ValueError, RecursionError):
            raise ModelError(
                f"{source} has damaged metadata, or comes from a newer silomark. Upgrade, or "
                "copy the file again."
            ) from None
