"""Hugging Face folders, whole or sharded."""

import json
from collections.abc import Callable
from pathlib import Path

from silomark.errors import FileError, ModelError
from silomark.files import explained, read_bounded, write_atomic
from silomark.models.forms.stored import Stored
from silomark.models.weights import Weights

_MAX_INDEX_BYTES = 256 << 20
# In order of preference. An index comes first, since stray files lie beside it.
_ENTRIES = (
    *("*.safetensors.index.json", "model.safetensors", "*.bin.index.json", "pytorch_model.bin"),
    *("*.safetensors", "*.onnx", "*.pt", "*.pth", "*.ckpt", "*.npz"),
)
# Anything else might be a second, unmarked copy of the weights.
_COMPANIONS = {"", ".jinja", ".json", ".md", ".model", ".py", ".tiktoken", ".txt", ".yaml", ".yml"}


def open_folder(path: Path, open_file: Callable[[Path], Stored]) -> Stored:
    entry = _entry(path) if path.is_dir() else path
    folder, is_index = entry.parent, entry.name.endswith(".index.json")
    homes = _weight_map(entry) if is_index else {}
    shards = {name: open_file(folder / name) for name in sorted({*homes.values()} or [entry.name])}
    weights = {
        name: array
        for file, shard in shards.items()
        for name, array in shard.weights.items()
        if homes.get(name, file) == file
    }

    def write(out: Path, changed: Weights, bare: dict[str, str] | None = None) -> None:
        if out.resolve().is_relative_to(folder.resolve()):
            raise FileError(f"{out} is in the model's own folder. Write the copy elsewhere.")
        with explained("copy", folder):
            for file in _companions(folder, entry):
                write_atomic(out / file, (folder / file).read_bytes())
        for name, shard in shards.items():
            own = {tensor: changed[tensor] for tensor in shard.weights if tensor in changed}
            if bare is None:
                shard.write(out / name, own)
            else:
                shard.write_bare(out / name, own, bare)

    reasons = [shard.unmarkable for shard in shards.values() if shard.unmarkable]
    return Stored(
        weights,
        write,
        write,
        metadata=next(iter(shards.values())).metadata,
        files=tuple(folder / name for name in shards),
        unmarkable=reasons[0] if reasons else None,
    )


def _entry(folder: Path) -> Path:
    for pattern in _ENTRIES:
        found = sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))
        if len(found) > 1:
            raise ModelError(f"{folder} holds {found[0].name} and {found[1].name}. Name one.")
        if found:
            return found[0]
    raise ModelError(f"{folder} holds no model file. Name the file, or the folder that holds it.")


def _weight_map(index: Path) -> dict[str, str]:
    try:
        homes = dict(json.loads(read_bounded(index, _MAX_INDEX_BYTES, "an index"))["weight_map"])
        if homes and all(Path(file).name == file for file in homes.values()):
            return homes
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    raise ModelError(f"{index} must map tensors to files in its own folder. Name a shard instead.")


def _companions(folder: Path, entry: Path) -> list[Path]:
    files = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
    return [
        file
        for file in files
        if file.suffix.lower() in _COMPANIONS
        and not any(part.startswith(".") for part in file.parts)
        and (folder / file == entry or not file.name.endswith(".index.json"))
    ]
