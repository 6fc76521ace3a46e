"""What the experiments share: sites made from arrays, and runs in a scratch folder."""

import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import silomark
from silomark.data.arrays import read_idx
from silomark.study.settings import DataSettings

HEART_COLUMNS = [
    *("age", "sex", "cp", "trestbps", "chol", "fbs", "restecg", "thalach", "exang", "oldpeak"),
    *("slope", "ca", "thal", "num"),
]
_PEAK_OF = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], capture_output=True, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def idx_arrays(images):
    arrays = read_idx(images, DataSettings())
    return arrays.x, arrays.y


def deal(folder, x, y, sites, seed=0):
    """Share the rows out at random, among so many sites or in such parts. Returns [sites]."""
    parts = np.ones(sites) if isinstance(sites, int) else np.array(sites)
    cuts = (np.cumsum(parts)[:-1] / parts.sum() * len(x)).round().astype(int)
    shares = np.split(np.random.default_rng(seed).permutation(len(x)), cuts)
    paths = {f"site-{number}": folder / f"site-{number}.npz" for number in range(len(parts))}
    folder.mkdir(exist_ok=True)
    for path, share in zip(paths.values(), shares, strict=True):
        np.savez(path, x=x[share], y=y[share])
    return paths


def study(sites, *, training=None, **settings):
    training = {"compare_alone": False, **(training or {})}
    return silomark.parse_study(
        {"owner": "Benchmark", "sites": sites, "training": training, **settings}
    )


def heart_study(data, folder):
    """What `init` makes of the four UCI files."""
    options = {"columns": HEART_COLUMNS, "positive": [1, 2, 3, 4], "missing_in": {"chol": [0]}}
    silomark.init([data], folder / "heart.toml", label="num", **options)
    return silomark.load_study(folder / "heart.toml")


def run(out, sites, **settings):
    """Train, and return the report and one site's copy."""
    report = silomark.train(study(sites, **settings), out)
    return report, out / "sites" / next(iter(sites)) / "model.safetensors"


def spread(values, digits=4):
    return f"{np.mean(values):.{digits}f} ± {np.std(values):.{digits}f}"


def command(*words):
    """Run silomark, and give the seconds and the peak memory of its largest process."""
    # Through a small go-between: a child's peak starts from that of the process it forked from.
    silomark_words = [sys.executable, "-m", "silomark", *map(str, words)]
    began = time.perf_counter()
    peak = subprocess.check_output([sys.executable, "-c", _PEAK_OF, *silomark_words])
    return f"{time.perf_counter() - began:.1f} s, {int(peak) * 1024 / 1e9:.2f} GB"
