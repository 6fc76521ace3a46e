"""Encoded rows, back in the form that users and other programs know."""

from typing import Any

import numpy as np
import pandas as pd

from silomark.data.schema import Array, Schema


def as_frame(x: Array, schema: Schema) -> pd.DataFrame:
    columns: dict[str, Any] = {}
    for name, kinds, span in schema.spans:
        codes = np.where(np.isnan(x[:, span.start]), -1, x[:, span].argmax(axis=1))
        columns[name] = np.array([*kinds, None], object)[codes] if kinds else x[:, span.start]
    return pd.DataFrame({name: columns[name] for name in schema.data.features or {}})
