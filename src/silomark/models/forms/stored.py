"""A model's tensors, and the way to write them back in the form they came in."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from silomark.models.weights import Weights, write_model


@dataclass(frozen=True, repr=False)
class Stored:
    weights: Weights
    write: Callable[[Path, Weights], None]
    """Writes a copy with these tensors, and all else as it was. It may change `weights`."""
    write_bare: Callable[[Path, Weights, dict[str, str]], None]
    """Writes only these tensors, and this metadata where the form has room for it."""
    metadata: dict[str, str] = field(default_factory=dict)
    files: tuple[Path, ...] = ()
    """For a folder, the files that the tensors came from."""
    unmarkable: str | None = None
    """Why a mark cannot be written into this form, if it cannot."""


def in_safetensors(weights: Weights, metadata: dict[str, str]) -> Stored:
    def write(path: Path, changed: Weights) -> None:
        write_model(path, changed, metadata)

    return Stored(weights, write, write_model, metadata)
