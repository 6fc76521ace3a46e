"""Accuracy by epsilon on the four UCI heart hospitals, with nothing else set."""

import argparse
import json
from pathlib import Path

import numpy as np
from studies import heart_study, scratch, spread

import silomark

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="holds the four processed.*.data files")
parser.add_argument("--epsilons", type=float, nargs="+", default=[0.3, 1, 3, 8])
parser.add_argument("--seeds", type=int, default=5)
options = parser.parse_args()


def accuracy(settings, epsilon, seed):
    """From the sites' own pages: the pooled figure is noisy."""
    with scratch() as folder:
        privacy = {"epsilon": epsilon, "ledgers": folder}
        study = silomark.parse_study(settings | {"seed": seed, "privacy": privacy})
        assert silomark.train(study, folder).verdict.marked
        own = [json.loads(p.read_text())["together"] for p in folder.glob("sites/*/report.json")]
    return np.average([one["accuracy"] for one in own], weights=[one["rows"] for one in own])


with scratch() as home:
    heart = heart_study(options.folder, home).model_dump(exclude_unset=True)
for epsilon in options.epsilons:
    found = [accuracy(heart, epsilon, seed) for seed in range(options.seeds)]
    print(f"epsilon {epsilon}: {spread(found, 3)}", flush=True)
