"""Kills runs at random moments, resumes them, and compares with a run that was left alone."""

import argparse
import json
import random
import subprocess
import sys
import time

import numpy as np
from sklearn.datasets import load_digits
from studies import deal, scratch

import silomark
from silomark.federation.checkpoint import load_checkpoint
from silomark.models.weights import read_model

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--kills", type=int, default=20)
parser.add_argument("--mode", default="masked")
options = parser.parse_args()
READERS = {
    "*.safetensors": read_model,
    "owner.key": silomark.load_key,
    "checkpoint.bin": load_checkpoint,
    "*.json": lambda path: json.loads(path.read_bytes()),
}


def start(out, *more):
    words = [sys.executable, "-m", "silomark", "train", study, "--out", out, *more]
    process = subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while not out.exists() and process.poll() is None:  # Until then there is nothing to damage.
        time.sleep(0.002)
    return process


def weights(out):
    return np.concatenate([a.ravel() for a in read_model(out / copy)[0].values()])


with scratch() as folder:
    sites = deal(folder, *load_digits(return_X_y=True), 4)
    study, copy = folder / "study.toml", "sites/site-0/model.safetensors"
    listed = "".join(f'{site} = "{path.name}"\n' for site, path in sites.items())
    study.write_text(
        f'owner = "Benchmark"\n[sites]\n{listed}[aggregation]\nmode = "{options.mode}"'
    )
    process, began = start(folder / "whole"), time.perf_counter()
    assert process.wait() == 0
    length, key = time.perf_counter() - began, folder / "whole/coordinator/owner.key"
    whole = weights(folder / "whole")
    again = [folder / f"again-{number}" for number in range(5)]
    for out in again:
        silomark.train(study, out, key=key)
    print("unbroken runs differ by", *(f"{abs(weights(out) - whole).max():.1e}" for out in again))
    gaps, rounds = [], []
    while len(gaps) < options.kills:
        out = folder / f"killed-{random.getrandbits(32)}"
        process = start(out, "--key", key)
        time.sleep(random.uniform(0, length))
        process.kill()
        if process.wait() == 0:
            continue
        for pattern, read in READERS.items():
            for path in out.rglob(pattern):
                read(path)
        saved = out / "coordinator/checkpoint.bin"
        rounds.append(load_checkpoint(saved)[0].rounds_done if saved.exists() else None)
        assert silomark.train(study, out, resume=True, key=key).verdict.marked
        gaps.append(abs(weights(out) - whole).max())
print(f"{len(gaps)} kills resumed with no damaged file; checkpoints at rounds {rounds}")
print(f"resumed runs differ by {np.median(gaps):.1e} (median), {max(gaps):.1e} (most)")
