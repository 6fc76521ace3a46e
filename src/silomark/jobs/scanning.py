"""Looks for hidden data in a model, and for ways out in a model's code."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from pydantic import BaseModel

from silomark.errors import FileError, ModelError
from silomark.exfiltration.code_scan import scan_source
from silomark.exfiltration.container_scan import safetensors_end, scan_file, scan_metadata
from silomark.exfiltration.findings import Finding
from silomark.exfiltration.weight_scan import scan_weights
from silomark.files import StrPath, explained
from silomark.models.forms import open_model, unwrapped
from silomark.models.forms.stored import Stored
from silomark.models.weights import ModelLike
from silomark.study.settings import BUILT_IN_MODELS
from silomark.training.card import ModelCard

_CANNOT_SEE = (
    "Encrypted or compressed low bits look like noise, and answers to secret queries leave no "
    "trace. Payloads in signs and values often pass too. Only sanitize removes what scan misses."
)
_COMPILED = (".so", ".pyd", ".dylib", ".dll", ".pth", ".pyc")


class Scan(BaseModel):
    findings: list[Finding]
    cannot_see: str


def open_whole(model: ModelLike) -> Stored:
    """Also opens safetensors with bytes after the end, which the library refuses."""
    if isinstance(model, str | os.PathLike) and (path := Path(model)).is_file():
        with explained("read", path), tempfile.TemporaryDirectory() as folder:
            if (found := safetensors_end(path)) and 0 < found[0] < path.stat().st_size:
                os.truncate(trimmed := shutil.copy(path, folder), found[0])
                return open_model(trimmed)
    return open_model(model)


def card_of(stored: Stored) -> ModelCard | None:
    try:
        return ModelCard.read(stored.metadata, "")
    except ModelError:
        return None


def expected_tensors(stored: Stored, reference: "ModelLike | None") -> set[str] | None:
    """The names that the model should have, if a reference or its own card tells."""
    if reference is not None:
        return set(map(unwrapped, open_model(reference).weights))
    if (card := card_of(stored)) is None or card.model.kind not in BUILT_IN_MODELS:
        return None
    from silomark.jobs.predictor import Predictor  # Slow, and other models do without torch.

    return set(Predictor(card, None).model.state_dict())


def _metadata(stored: Stored) -> Mapping[str, str]:
    ours = card.metadata() if (card := card_of(stored)) else {}
    return {key: value for key, value in stored.metadata.items() if key not in ours}


def _findings(model: ModelLike, reference: "ModelLike | None") -> Iterator[Finding]:
    stored = open_whole(model)
    for path in stored.files or ([Path(model)] if isinstance(model, str | os.PathLike) else []):
        with explained("read", path):
            yield from scan_file(path)
    yield from scan_metadata(_metadata(stored), "the header")
    expected = expected_tensors(stored, reference)
    spare = [n for n in stored.weights if expected is not None and unwrapped(n) not in expected]
    for name in spare:
        yield Finding(kind="spare tensor", where=name, detail="The model has no use for it.")
    yield from scan_weights({n: array for n, array in stored.weights.items() if n not in spare})


def scan(model: ModelLike, *, reference: "ModelLike | None" = None) -> Scan:
    """Look for hidden payloads. `reference` is a trusted model with the same tensors."""
    return Scan(findings=list(_findings(model, reference)), cannot_see=_CANNOT_SEE)


def check_code(path: StrPath) -> Scan:
    """List the network, process and file calls in a Python file or folder, without running it."""
    root = Path(path)
    files = sorted(root.rglob("*")) if root.is_dir() else [root]
    sources = [file for file in files if file.suffix == ".py" or file == root]
    if not sources:
        raise FileError(f"{root} holds no Python source. Name the model's file or package.")
    findings = [
        f for file in sources for f in scan_source(file, str(file.relative_to(root.parent)))
    ]
    findings += [
        Finding(kind="hidden code", where=str(file), detail="compiled, and not read")
        for file in files
        if file.suffix in _COMPILED and file.parent.name != "__pycache__"
    ]
    return Scan(
        findings=findings,
        cannot_see="Code that means to hide can, and imported packages are not read. Train with "
        "no network as well.",
    )
