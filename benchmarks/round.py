"""One encrypted round, beside NVIDIA FLARE's TenSEAL recipe.

Both sides run on the same engine and count everything from a site's weights to its decrypted
copy. Ours also marks the model and adds decryption noise; the baseline does neither.
"""

import argparse
import json
import time

import numpy as np
import tenseal
from threadpoolctl import threadpool_limits

from silomark.aggregation.ckks.secret import SiteKey
from silomark.aggregation.ckks.summing import CkksCoordinator
from silomark.engines.local import cores, local_engine
from silomark.models.layout import Layout
from silomark.models.weights import read_model
from silomark.models.zoo import ResNet18, built_in
from silomark.study.settings import WatermarkSettings
from silomark.watermark.additive import AdditiveMarker
from silomark.watermark.keygen import new_key

SITES = 5
MODELS = {
    "small": lambda: built_in("mlp", (784,), 10, [128]),
    "resnet18": lambda: ResNet18(3, 10),
}


class Ours:
    def __init__(self, weights):
        self.layout = Layout.of(weights)
        key = new_key(weights, self.layout.matrices, WatermarkSettings(), owner="Benchmark")
        self.marker = AdditiveMarker(key, weights, rounds=20, strength=1.0)
        self.site = OurSite(weights, self.layout, self.marker.pilot)

    def aggregate(self, uploads):
        total = CkksCoordinator().new_sum(self.layout)
        for upload in uploads:
            total.include(upload)
        self.marker.remark(total, 1, shrinkage=1.0, boost=0.0, predicted=None)
        return list(total.export())


class OurSite:
    def __init__(self, weights, layout, pilot):
        self.weights, self.layout, self.pilot = weights, layout, pilot
        self.key = SiteKey.generate()

    def upload(self):
        return self.key.seal(self.weights, self.layout, 1 / SITES)

    def download(self, frames):
        self.pilot.read(self.layout.unflatten(self.key.open(frames, self.layout)))


class Recipe:
    """A `ckks_vector` a tensor, weighted in the clear, summed, and multiplied by one scalar."""

    def __init__(self, weights):
        self.context = tenseal.context(
            tenseal.SCHEME_TYPE.CKKS,
            8192,
            coeff_mod_bit_sizes=[60, 40, 40],
            encryption_type=tenseal.ENCRYPTION_TYPE.SYMMETRIC,
            n_threads=1,
        )
        self.context.global_scale = 2**40
        self.site = RecipeSite(weights, self.context.serialize(save_secret_key=True))

    def aggregate(self, uploads):
        totals = None
        for upload in uploads:
            vectors = [tenseal.ckks_vector_from(self.context, frame) for frame in upload]
            totals = (
                vectors if totals is None else list(map(type(vectors[0]).add_, totals, vectors))
            )
        return [total.mul_(1 / SITES).serialize() for total in totals]


class RecipeSite:
    def __init__(self, weights, context):
        self.weights, self.serialised, self.context = weights, context, None

    def upload(self):
        self.context = self.context or tenseal.context_from(self.serialised, n_threads=1)
        for array in self.weights.values():
            yield tenseal.ckks_vector(self.context, array.reshape(-1) * np.float64(1)).serialize()

    def download(self, frames):
        for array, frame in zip(self.weights.values(), frames, strict=True):
            values = tenseal.ckks_vector_from(self.context, frame).decrypt()
            np.array(values, np.float32).reshape(array.shape)


class Party:
    def __init__(self, site):
        self.site = site

    def handle(self, request):
        frames = iter(request)
        step = next(frames)
        if step == b"upload":
            yield from self.site.upload()
        elif step == b"download":
            self.site.download(frames)


def one_round(side, transport, names):
    """Return the bytes that one site sends and receives."""
    sent = []

    def counted(frames):
        for frame in frames:
            sent.append(len(frame))
            yield frame

    replies = transport.exchange(names, lambda _: [b"upload"])
    download = side.aggregate(counted(frames) for _, frames in replies)
    for _, frames in transport.exchange(names, lambda _: [b"download", *download]):
        list(frames)
    return sum(sent) // len(names), sum(map(len, download))


def measure(side, workers, repeats):
    """The median round, by the CPU's clock in one process and by the wall's with workers."""
    parties = {f"site-{number}": Party(side.site) for number in range(SITES)}
    clock, times = time.process_time if workers == 1 else time.perf_counter, []
    with local_engine(parties, workers) as transport, threadpool_limits(1):
        for _, frames in transport.exchange(list(parties), lambda _: [b"wake"]):
            list(frames)
        for _ in range(repeats):
            began = clock()
            traffic = one_round(side, transport, list(parties))
            times.append(clock() - began)
    return float(np.median(times)), *traffic


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--workers", type=int, default=max(2, min(SITES, cores())))
    options = parser.parse_args()
    for model in options.models:
        weights = read_model(MODELS[model]())[0]
        found = {"model": model, "values": sum(array.size for array in weights.values())}
        for name, kind in (("silomark", Ours), ("recipe", Recipe)):
            cpu, up, down = measure(kind(weights), 1, options.repeats)
            wall = measure(kind(weights), options.workers, options.repeats)[0]
            found[name] = {"cpu": round(cpu, 3), "wall": round(wall, 3), "up": up, "down": down}
        ours, theirs = found["silomark"], found["recipe"]
        found["times less"] = {
            "cpu": round(theirs["cpu"] / ours["cpu"], 2),
            "wall": round(theirs["wall"] / ours["wall"], 2),
            "bytes": round((theirs["up"] + theirs["down"]) / (ours["up"] + ours["down"]), 2),
        }
        print(json.dumps(found), flush=True)
