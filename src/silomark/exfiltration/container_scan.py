"""Looks in a model file for bytes that are no part of the model."""

import json
import math
import pickletools
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from silomark.errors import ModelError
from silomark.exfiltration.findings import Finding

_MAX_HEADER_BYTES = 100 << 20
_TORCH_ENTRY = re.compile(
    r"[^/]*/(data\.pkl|data/\d+|byteorder|version|\.format_version|\.storage_alignment"
    r"|\.data/serialization_id)"
)
_NAME = re.compile(r"[\w.:/+-]{0,160}")
_END_OF_ZIP = b"PK\x05\x06"


def is_usual(key: str, value: str) -> bool:
    return key == "format" and value in ("pt", "tf", "flax", "np", "mlx")


def scan_metadata(metadata: Mapping[str, str], where: str) -> Iterator[Finding]:
    if unknown := {key: value for key, value in metadata.items() if not is_usual(key, value)}:
        size = sum(len(key) + len(value) for key, value in unknown.items())
        detail = f"{len(unknown)} unknown entries of {size:,} characters."
        yield Finding(kind="metadata", where=where, detail=detail)


def _spare(path: Path, count: int, place: str) -> Iterator[Finding]:
    if count > 0:
        yield Finding(kind="trailing bytes", where=path.name, detail=f"{count:,} bytes {place}.")


def safetensors_end(path: Path) -> tuple[int, int] | None:
    """Where the last tensor ends, and how much of the header is idle. None for other forms."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        text = file.read(length) if length <= _MAX_HEADER_BYTES else b""
    if not text.startswith(b"{"):
        return None
    try:
        header: dict[str, Any] = json.loads(text)
        tensors = {name: entry for name, entry in header.items() if name != "__metadata__"}
        end = max((int(entry["data_offsets"][1]) for entry in tensors.values()), default=0)
        needed = header | {
            name: {field: entry[field] for field in ("dtype", "shape", "data_offsets")}
            for name, entry in tensors.items()
        }
    except (ValueError, TypeError, LookupError, RecursionError, OverflowError):
        raise ModelError(f"{path} has a damaged header. Copy it again.") from None
    return 8 + length + end, length - len(json.dumps(needed, separators=(",", ":"))) - 7


def _scan_zip(path: Path) -> Iterator[Finding]:
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        entries, size = archive.infolist(), path.stat().st_size
        file.seek(max(0, size - 70_000))
        yield from _spare(path, len(file.read().rpartition(_END_OF_ZIP)[2]) - 18, "after the end")
        names = [entry.filename for entry in entries]
        is_npz = all(name.endswith(".npy") for name in names)
        if not is_npz and (spare := [name for name in names if not _TORCH_ENTRY.fullmatch(name)]):
            yield Finding(kind="metadata", where=path.name, detail=f"{len(spare)} unknown files.")
        used = sum(entry.compress_size + 2 * len(entry.filename) + 300 for entry in entries)
        yield from _spare(path, size - used - 200, "between the files")
        for name in (name for name in names if name.endswith("/data.pkl")):
            with archive.open(name) as pickled:
                values = [value for _, value, _ in pickletools.genops(pickled)]
            texts = [v for v in values if isinstance(v, bytes | str)]
            words = [t for t in texts if isinstance(t, bytes) or not _is_name(t)]
            numbers = sum(isinstance(v, float) and math.isfinite(v) for v in values)
            if words or numbers > 100:
                detail = f"{len(words)} texts and {numbers} numbers lie beside the tensors."
                yield Finding(kind="metadata", where=path.name, detail=detail)


def _is_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text) or re.fullmatch(r"(torch|collections|numpy)[\w.]* \w+", text))


def _scan_onnx(path: Path) -> Iterator[Finding]:
    import onnx

    from silomark.models.forms.onnx_files import unused_tensors

    model = onnx.load(path, format="protobuf", load_external_data=False)
    notes = {"doc": model.doc_string + model.graph.doc_string}
    notes |= {entry.key: entry.value for entry in model.metadata_props}
    yield from scan_metadata({key: value for key, value in notes.items() if value}, path.name)
    for name in sorted(map(str, unused_tensors(model))):
        yield Finding(kind="spare tensor", where=name, detail="No node uses it.")
    size = model.ByteSize()
    model.DiscardUnknownFields()
    yield from _spare(path, size - model.ByteSize(), "in unknown fields")


def scan_file(path: Path) -> Iterator[Finding]:
    """For a file that has been opened as a model, unless it is safetensors."""
    with path.open("rb") as file:
        head = file.read(2)
    if found := safetensors_end(path):
        yield from _spare(path, path.stat().st_size - found[0], "after the last tensor")
        yield from _spare(path, found[1], "of the header say nothing")
    elif head == b"PK":
        yield from _scan_zip(path)
    elif not head.startswith(b"\x80"):
        yield from _scan_onnx(path)
