"""Targets for the fuzzer. Each may raise only a SilomarkError, whatever bytes it is given."""

import hashlib
import io
import json
import struct
from contextlib import suppress
from functools import cache

import numpy as np
import onnx
import safetensors.numpy
import torch
from federating import Federation
from helpers import ROOT, patients, table_study

import silomark
from silomark.engines.local import _InProcess
from silomark.federation.coordinator import Coordinator, Duties
from silomark.privacy.ledger import Ledger
from silomark.watermark.key import json_digest

V1 = ROOT / "tests/fixtures/v1"
MODES = ("masked", "shares", "ckks", "plain")
_PLACE = struct.Struct("<BBBHB")


class Targets:
    def __init__(self, folder):
        self.folder, self.file = folder, folder / "input"

    @cache  # noqa: B019
    def _federation(self, mode):
        frames = [patients(6, seed)[["age", "outcome"]] for seed in range(3)]
        settings = {"training": {"rounds": 1}, "watermark": {"enabled": False}}
        settings |= {"aggregation": {"mode": mode}, "model": {"kind": "linear"}}
        return Federation(table_study(self.folder, frames=frames, **settings))

    def messages(self, data):
        """One frame of a real study is spliced, on its way to a site or back."""
        mode, number, place, offset, cut = _PLACE.unpack(data[: _PLACE.size].ljust(_PLACE.size))
        federation, seen = self._federation(MODES[mode % 4]), iter(range(10**6))

        def spliced(site, step, frames):
            if next(seen) == number % 140:
                frame = frames[place % len(frames)]
                start = offset % len(frame)
                frame = frame[:start] + data[_PLACE.size :] + frame[start + cut :]
                frames[place % len(frames)] = frame or b"-"
            return frames

        federation.vaults = {site: type(vault)() for site, vault in federation.vaults.items()}
        federation.enrol(federation.vaults)
        federation.log.clear()
        federation.forge, federation.meddle = spliced, lambda *sent: [spliced(*sent)]
        federation.run()

    def keys(self, data):
        with suppress(ValueError, RecursionError, TypeError, AttributeError):  # Mend the checksum.
            fields = json.loads(data)
            kept = {n: v for n, v in fields.items() if n not in ("format", "version", "checksum")}
            data = json.dumps(fields | {"checksum": json_digest(kept)}).encode()
        self.file.write_bytes(data)
        silomark.inspect_key(self.file)
        model = V1 / ("schemes/marked" if b'"arrays"' in data else "additive")
        silomark.verify(f"{model}.safetensors", self.file)
        silomark.trace(f"{model}.safetensors", self.file)

    def checkpoints(self, data):
        mode, frames = MODES[sum(data[:1]) % 4], data[1:].split(b"\xfe|\xfe")
        frames.append(hashlib.sha256(b"".join(frames)).digest())
        whole = b"silomark checkpoint 1\n" + b"".join(struct.pack("<Q", len(f)) + f for f in frames)
        self.file.write_bytes(whole if sum(data[:1]) < 200 else whole[:22] + data)
        made = self._federation(mode)
        Coordinator(made.plan, made.prepared.start, None, _InProcess({}), Duties(self.file))

    def ledgers(self, data):
        self.file.write_bytes(data)
        assert Ledger(self.file).read().spent >= 0

    def suspects(self, data):
        self.file.write_bytes(data)
        silomark.verify(self.file, V1 / "additive.key")
        silomark.verify(self.file, V1 / "projection.key")

    def seeds(self, name):
        """Whole inputs, for the fuzzer to start from."""
        if name == "messages":
            return [_PLACE.pack(n % 4, n * 7, n, 9 + n, 1) + b"9" for n in range(24)]
        if name == "checkpoints":
            return list(map(self._checkpoint, (0, 1, 3)))
        if name == "suspects":
            return list(_models())
        return [
            path.read_bytes()
            for path in sorted(V1.rglob(f"*.{name[:-1]}"))
            if path.stat().st_size < 30_000
        ]

    def _checkpoint(self, number):
        from silomark.federation.checkpoint import load_checkpoint

        federation, path = self._federation(MODES[number]), self.folder / f"{number}.bin"
        federation.run(checkpoint=path)
        progress, frames = load_checkpoint(path)
        return bytes([number]) + b"\xfe|\xfe".join([progress.model_dump_json().encode(), *frames])

    def run(self, name, data):
        with suppress(silomark.SilomarkError):
            getattr(self, name)(data)


def _models():
    whole = safetensors.numpy.load_file(V1 / "additive.safetensors")
    name = min((name for name in whole if whole[name].ndim == 2), key=lambda n: whole[n].size)
    weights = {name: whole[name], "bias": np.ones(3, np.float16)}
    yield safetensors.numpy.save(weights, {"format": "pt"})
    tensors = {"model": {name: torch.from_numpy(array) for name, array in weights.items()}}
    for save in (
        lambda file: np.savez(file, **weights),
        lambda file: np.savez_compressed(file, **weights),
        lambda file: torch.save(tensors, file),
        lambda file: torch.save(tensors, file, _use_new_zipfile_serialization=False),
    ):
        save(content := io.BytesIO())
        yield content.getvalue()
    stored = [onnx.numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = onnx.helper.make_graph([], "graph", [], [], stored)
    yield onnx.helper.make_model(graph).SerializeToString()
