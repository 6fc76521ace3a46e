"""Options that several commands share."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def _importable_from_here(builder: str | None) -> str | None:
    if builder is not None:
        sys.path.append(str(Path.cwd()))
    return builder


def listed(options: list[str] | None) -> list[str]:
    return [item.strip() for option in options or [] for item in option.split(",")]


StudyFile = Annotated[Path, Argument(help="The study file.")]
Builder = Annotated[
    str | None,
    Option(help="package.module:function, for a custom model.", callback=_importable_from_here),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Force = Annotated[bool, Option("--force", help="Replace what is already there.")]
Model = Annotated[Path, Argument(help="A safetensors file.")]
Encoding = Annotated[str | None, Option(help="The tables' encoding, if not UTF-8.")]
Decimal = Annotated[str | None, Option(help="The decimal mark, '.' or ',', if it is ambiguous.")]
AnyModel = Annotated[
    Path, Argument(help="Safetensors, a PyTorch checkpoint, ONNX, .npz or a Hugging Face folder.")
]
