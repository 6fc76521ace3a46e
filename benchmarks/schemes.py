"""The published schemes: what each costs, its false alarms, the report's findings, its claim."""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from studies import deal, idx_arrays, scratch, spread, study

import silomark
from silomark.data.images import Images
from silomark.data.schema import Schema
from silomark.exfiltration.retraining import distilled
from silomark.jobs.benches import study_bench
from silomark.jobs.preparing import prepare_study
from silomark.schemes import embedding
from silomark.schemes.base import Access
from silomark.study.settings import DataSettings
from silomark.training.bench import Examples
from silomark.watermark.key import IN_WEIGHTS, SCHEMES

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("part", choices=["cost", "alarms", "findings", "claims", "extraction"])
parser.add_argument(
    "images", type=Path, help="Fashion-MNIST's IDX file, or CIFAR-10's train folder"
)
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--schemes", nargs="+", default=[n for n in SCHEMES if n not in IN_WEIGHTS])
options = parser.parse_args()
torch.set_num_threads(1)
EPOCHS, KIND = 10, "networks:small_cnn" if options.images.is_dir() else "networks:lenet5"


def examples():
    if not options.images.is_dir():
        return idx_arrays(options.images)
    images = Images(options.images, DataSettings())
    x = images.inputs(Schema(form="array", shape=(3, 32, 32), data=DataSettings()))[0]
    return x, images.labels().distinct[0]


def trained(start, seed, steps):
    began = time.process_time()
    return start.fresh(seed).fit(steps, 2e-3), time.process_time() - began


def cost(start, steps):
    found = {name: [] for name in options.schemes}
    for seed in range(options.seeds):
        bench, seconds = trained(start, seed, steps)
        print(f"unmarked: {bench.quality():.4f} in {seconds:.0f} s", flush=True)
        for name, results in found.items():
            began = time.process_time()
            scheme = embedding.new_scheme(name, bench, "Benchmark")
            marked = embedding.embed([scheme], bench, steps, from_scratch=False)
            share, reading = (time.process_time() - began) / seconds, scheme.read(Access.of(marked))
            results.append(
                (reading.marked, reading.wdr, 100 * (bench.quality() - marked.quality()), share)
            )
            print(" ", name, np.round(results[-1], 3), flush=True)
    for name, results in found.items():
        print(name, "verified, matches, points, time:", *np.mean(results, axis=0).round(2))


def alarms(start, steps):
    """Half of the innocent models descend from the very one that was marked."""
    bench = trained(start, 0, steps // 8)[0]
    innocent = [bench.copy().fit(10 * n + 1, 2e-3) for n in range(10)]
    innocent += [trained(start, seed, 200)[0] for seed in range(1, 11)]
    for name in options.schemes:
        scheme = embedding.new_scheme(name, bench, "Benchmark")
        marked = Access.of(embedding.taught([scheme], bench, 300))
        models = [scheme.read(Access.of(one)) for one in innocent]
        keys = [scheme.rekeyed().read(marked) for _ in range(1000)]
        small = np.mean([reading.log10_p <= -2 for reading in keys])
        counts = (sum(reading.marked for reading in side) for side in (models, keys))
        print(
            name, "alarms of 20 models, of 1,000 keys:", *counts, f"p <= 0.01: {small}", flush=True
        )


def compared(planned, folder, **grid):
    for trial in silomark.compare(planned, folder / "out", force=True, **grid).trials:
        left = "; ".join(f"{n} {one.wdr:.2f}/{one.quality:.2f}" for n, one in trial.attacks.items())
        print(
            trial.model,
            trial.scheme,
            trial.size,
            f"{trial.wdr:.2f} {100 * trial.cost:.2f}",
            trial.detected,
            left,
            flush=True,
        )


def extraction(start, steps, folder):
    """The thief has a third of the images, and each one's answer."""
    stolen, bench = start.train.at(slice(0, None, 3)), trained(start, 0, steps // 3)[0]
    found = {"dawn": [], "entangled": [], "zhang-content": []}
    for seed in range(options.seeds):
        key = silomark.create_key(bench.model, owner="Benchmark")
        dawn = silomark.Dawn(bench.answers, key, folder / f"log-{seed}", classes=10)
        answered = Examples(stolen.x, dawn(stolen.x, "thief"))
        copy = start.fresh(seed + 1, answered).fit(steps, 2e-3)
        verdict = dawn.verify(copy.answers, "thief")
        found["dawn"].append((verdict.wdr, verdict.marked))
        for name in ("entangled", "zhang-content"):
            scheme = embedding.new_scheme(name, bench, "Benchmark")
            marked = embedding.taught([scheme], bench, 700).copy(train=stolen.at(slice(4000)))
            reading = scheme.read(Access.of(distilled(marked)))
            found[name].append((reading.wdr, reading.marked))
    for name, results in found.items():
        print(name, spread([wdr for wdr, _ in results], 2), results, flush=True)


with scratch() as folder:
    sites = deal(folder, *examples(), [19, 1])
    settings = {"data": {"test_share": 0.1}, "aggregation": {"min_sites": 2}}
    planned = study(sites, model={"kind": KIND}, training={"rounds": EPOCHS}, **settings)
    start = study_bench(prepare_study(planned))
    steps = start.steps_in(EPOCHS)
    if options.part == "findings":
        models = [f"networks:lenet{n}" for n in (1, 3, 5)]
        compared(planned, folder, schemes=options.schemes, models=models, sizes=[4e-4, 2e-3, 1e-2])
    elif options.part == "claims":
        for seed in range(options.seeds):
            compared(planned.model_copy(update={"seed": seed}), folder, schemes=options.schemes)
    elif options.part == "extraction":
        extraction(start, steps, folder)
    else:
        {"cost": cost, "alarms": alarms}[options.part](start, steps)
