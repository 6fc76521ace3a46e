"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Force = Annotated[bool, Option("--force", help="Replace what is already there.")]
Model = Annotated[Path, Argument(help="A safetensors file.")]
Encoding = Annotated[str | None, Option(help="The tables' encoding, if not UTF-8.")]
Decimal = Annotated[str | None, Option(help="The decimal mark, '.' or ',', if it is ambiguous.")]
