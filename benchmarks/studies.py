"""What the experiments share: sites made from arrays, and runs in a scratch folder."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import silomark
from silomark.data.arrays import read_idx
from silomark.study.settings import DataSettings


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def idx_arrays(images):
    arrays = read_idx(images, DataSettings())
    return arrays.x, arrays.y


def deal(folder, x, y, sites, seed=0):
    """Share the rows out at random, and return the study's [sites]."""
    shares = np.array_split(np.random.default_rng(seed).permutation(len(x)), sites)
    paths = {f"site-{number}": folder / f"site-{number}.npz" for number in range(sites)}
    for path, share in zip(paths.values(), shares, strict=True):
        np.savez(path, x=x[share], y=y[share])
    return paths


def run(out, sites, *, training=None, **settings):
    """Train, and return the report and one site's copy."""
    training = {"compare_alone": False, **(training or {})}
    study = {"owner": "Benchmark", "sites": sites, "training": training, **settings}
    report = silomark.train(silomark.parse_study(study), out)
    return report, out / "sites" / next(iter(sites)) / "model.safetensors"


def spread(values, digits=4):
    return f"{np.mean(values):.{digits}f} ± {np.std(values):.{digits}f}"
