"""One round in each mode, beside NVIDIA FLARE's TenSEAL recipe.

Both sides run on the same engine and count everything from a site's weights to its readable
copy. Ours is the real coordinator and sites with training left out, so it also has the key
exchange, the mark, the pilot and the pooled metrics. The baseline has none of them.
"""

import argparse
import json
import time
from contextlib import suppress
from functools import partial
from itertools import chain

import numpy as np
import tenseal
from idle import idle_study
from threadpoolctl import threadpool_limits

from silomark.engines.local import cores, local_engine
from silomark.federation.coordinator import Coordinator
from silomark.models.weights import read_model
from silomark.models.zoo import ResNet18, built_in

SITES = 5
NAMES = [f"site-{number}" for number in range(SITES)]
MODELS = {
    "small": lambda: built_in("mlp", (784,), 10, [128]),
    "resnet18": lambda: ResNet18(3, 10),
}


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


def time_recipe(weights, clock, workers, rounds):
    side, ticks = Recipe(weights), []
    with local_engine(dict.fromkeys(NAMES, Party(side.site)), workers) as transport:
        for _, frames in transport.exchange(NAMES, lambda _: [b"wake"]):
            list(frames)
        ticks.append(clock())
        for _ in range(rounds):
            traffic = one_round(side, transport)
            ticks.append(clock())
    return np.diff(ticks).mean(), *traffic


def time_ours(weights, clock, workers, rounds, mode, fingerprints):
    """From round 2 on, since round 1 hands out the start. The mark grows in every timed round."""
    plan, key, sites = idle_study(
        weights,
        SITES,
        training={"rounds": 3 * (rounds + 1)},
        aggregation={"mode": mode},
        watermark={"fingerprints": fingerprints},
    )
    ticks = []

    def on_round(progress):
        costs = progress.costs.root.values()
        ticks.append([clock(), sum(c.bytes_up for c in costs), sum(c.bytes_down for c in costs)])
        if progress.rounds_done > rounds:
            raise StopIteration

    with local_engine(sites, workers) as transport, suppress(StopIteration):
        Coordinator(plan, weights, key, transport).run(on_round)
    seconds, up, down = np.diff(ticks[1:], axis=0).mean(axis=0)
    return seconds, round(up / SITES), round(down / SITES)


SIDES = {
    "recipe": time_recipe,
    "masked": partial(time_ours, mode="masked", fingerprints=True),
    "shares": partial(time_ours, mode="shares", fingerprints=True),
    "ckks": partial(time_ours, mode="ckks", fingerprints=True),
    "ckks-mark-only": partial(time_ours, mode="ckks", fingerprints=False),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=max(2, min(SITES, cores())))
    options = parser.parse_args()
    threadpool_limits(1)
    for model in options.models:
        weights, baseline = read_model(MODELS[model]())[0], None
        values = sum(array.size for array in weights.values())
        for name in options.sides:
            # By the CPU's clock in one process, and by the wall's with workers.
            cpu, up, down = SIDES[name](weights, time.process_time, 1, options.rounds)
            wall = SIDES[name](weights, time.perf_counter, options.workers, options.rounds)[0]
            baseline = baseline or (cpu, wall, up + down)
            less = np.round(np.array(baseline) / (cpu, wall, up + down), 2).tolist()
            found = {"cpu": round(cpu, 3), "wall": round(wall, 3), "up": up, "down": down}
            line = {"values": values, "side": name, **found, "times less": less}
            print(json.dumps(line), flush=True)
