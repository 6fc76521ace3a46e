"""Time and memory on large tables, and reading beside pandas alone."""

import argparse
import time

import numpy as np
import pandas as pd
from studies import command, scratch

from silomark.data.sites import read_sites
from silomark.study.loading import load_study

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
parser.add_argument("--sites", type=int, nargs="+", default=[5, 50])
options = parser.parse_args()


def table(rows, random):
    """Fifty columns: 45 measurements with gaps, four of categories, and a label."""
    numbers = random.normal(50, 10, (rows, 45)).round(2)
    frame = pd.DataFrame(numbers).add_prefix("m").mask(random.random(numbers.shape) < 0.02)
    for number in range(4):
        frame[f"c{number}"] = random.choice(["low", "middle", "high"], rows)
    frame["ill"] = np.where(
        numbers[:, :5].sum(axis=1) + random.normal(0, 9, rows) > 250, "yes", "no"
    )
    return frame


def best_of_three(job):
    times = []
    for _ in range(3):
        began = time.perf_counter()
        job()
        times.append(time.perf_counter() - began)
    return min(times)


def measure(folder, rows, sites):
    paths = [folder / f"site-{number}.csv" for number in range(sites)]
    for number, path in enumerate(paths):
        table(rows // sites, np.random.default_rng(number)).to_csv(path, index=False)
    study = folder / "study.toml"
    init = command("init", *paths, "--label", "ill", "--out", study)
    train = command("train", study, "--out", folder / "run")
    predict = command("predict", folder / "run/sites/site-0/model.safetensors", paths[0])
    ours = best_of_three(lambda: read_sites(load_study(study)))
    theirs = best_of_three(lambda: [pd.read_csv(path) for path in paths])
    print(
        f"{rows:,} rows, {sites} sites: read and encode {ours:.2f} s, pandas alone {theirs:.2f} s "
        f"({ours / theirs:.2f} times); init {init}; train {train}; predict one site {predict}",
        flush=True,
    )


for rows in options.rows:
    for sites in options.sites:
        with scratch() as folder:
            measure(folder, rows, sites)
