"""Model files as they turn up. Nothing in a file is ever run."""

import os
import zipfile
from pathlib import Path

from silomark.errors import ModelError
from silomark.files import check_unpacked, explained
from silomark.models.forms.stored import Stored, in_safetensors
from silomark.models.weights import ModelLike, read_model

_WRAPPERS = {"module", "_orig_mod"}
_CONTAINERS = {"model", "state_dict", "model_state_dict"}


def unwrapped(name: str) -> str:
    """A tensor's name without what DataParallel, torch.compile and checkpoints add to it."""
    parts = [part for part in name.split(".") if part not in _WRAPPERS]
    while len(parts) > 1 and parts[0] in _CONTAINERS:
        del parts[0]
    return ".".join(parts)


def open_model(model: ModelLike) -> Stored:
    """Open a file or folder in any form, a `state_dict` or a module."""
    if not isinstance(model, str | os.PathLike):
        return in_safetensors(*read_model(model))
    path = Path(model)
    if path.is_dir() or path.name.endswith(".index.json"):
        from silomark.models.forms.folders import open_folder

        return open_folder(path, _open_file)
    return _open_file(path)


def _open_file(path: Path) -> Stored:
    """The content decides the form, since a thief chooses the name."""
    with explained("read", path):
        with path.open("rb") as file:
            head = file.read(9)
        if head[8:] == b"{":
            return in_safetensors(*read_model(path))
        if head.startswith(b"PK") and all(n.endswith(".npy") for n in _entries(path)):
            from silomark.models.forms.npz import open_npz

            return open_npz(path)
        if head.startswith((b"PK", b"\x80")):
            from silomark.models.forms.checkpoints import open_checkpoint

            return open_checkpoint(path)
        from silomark.models.forms.onnx_files import open_onnx

        return open_onnx(path)


def _entries(path: Path) -> list[str]:
    try:
        check_unpacked(path)
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()
    except (zipfile.BadZipFile, RuntimeError, ValueError):
        raise ModelError(f"{path} is cut short or damaged. Copy it again.") from None
