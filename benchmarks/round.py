"""One encrypted round, beside NVIDIA FLARE's TenSEAL recipe.

Both sides run on the same engine and count everything from a site's weights to its decrypted
copy. Ours also marks the model and adds decryption noise; the baseline does neither.
"""

import argparse
import json
import time
from itertools import chain

import numpy as np
import tenseal
from studies import study
from threadpoolctl import threadpool_limits

from silomark.aggregation.ckks.secret import SiteKey
from silomark.aggregation.ckks.summing import CkksCoordinator
from silomark.engines.local import cores, local_engine
from silomark.federation.coordinator import copies
from silomark.models.layout import Layout
from silomark.models.weights import read_model
from silomark.models.zoo import ResNet18, built_in
from silomark.watermark.keygen import new_key
from silomark.watermark.study_marks import StudyMarks

SITES = 5
NAMES = [f"site-{number}" for number in range(SITES)]
MODELS = {
    "small": lambda: built_in("mlp", (784,), 10, [128]),
    "resnet18": lambda: ResNet18(3, 10),
}


class Ours:
    def __init__(self, weights, fingerprints):
        self.layout, self.rows = Layout.of(weights), dict.fromkeys(NAMES, 1)
        plan = study(dict.fromkeys(NAMES, ""), watermark={"fingerprints": fingerprints})
        key = new_key(weights, self.layout.matrices, plan.watermark, owner="Benchmark")
        self.marks = StudyMarks(plan, key, weights)
        self.site = OurSite(weights, self.layout, self.marks.additive.pilot)

    def aggregate(self, uploads):
        """Round 2 has the most to do: the mark grows, and the last fingerprints come out."""
        total = CkksCoordinator().new_sum(self.layout)
        for upload in uploads:
            total.include(upload)
        self.marks.remark(total, 2, self.rows, boost=0.0, predicted=None)
        return copies(total, self.marks, 2)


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
        download = [total.mul_(1 / SITES).serialize() for total in totals]
        return lambda _: download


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


def one_round(side, transport):
    """Return the bytes that one site sends and receives."""
    sent, received = [], []

    def counted(frames, sizes):
        for frame in frames:
            sizes.append(len(frame))
            yield frame

    replies = transport.exchange(NAMES, lambda _: [b"upload"])
    copy_for = side.aggregate(counted(frames, sent) for _, frames in replies)
    for _, frames in transport.exchange(
        NAMES, lambda site: chain([b"download"], counted(copy_for(site), received))
    ):
        list(frames)
    return sum(sent) // SITES, sum(received) // SITES


def measure(side, workers, repeats):
    """The median round, by the CPU's clock in one process and by the wall's with workers."""
    parties = dict.fromkeys(NAMES, Party(side.site))
    clock, times = time.process_time if workers == 1 else time.perf_counter, []
    with local_engine(parties, workers) as transport, threadpool_limits(1):
        for _, frames in transport.exchange(NAMES, lambda _: [b"wake"]):
            list(frames)
        for _ in range(repeats):
            began = clock()
            traffic = one_round(side, transport)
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
        values = sum(array.size for array in weights.values())
        sides = {"recipe": Recipe(weights), "mark": Ours(weights, False)}
        sides["mark and fingerprints"] = Ours(weights, True)
        baseline = None
        for name, side in sides.items():
            wall = measure(side, options.workers, options.repeats)[0]
            cpu, up, down = measure(side, 1, options.repeats)
            baseline = baseline or (cpu, wall, up + down)
            less = np.round(np.array(baseline) / (cpu, wall, up + down), 2).tolist()
            found = {"cpu": round(cpu, 3), "wall": round(wall, 3), "up": up, "down": down}
            print(
                json.dumps({"values": values, "side": name, **found, "times less": less}),
                flush=True,
            )
