"""Table 3 of Lansari et al. 2024: a projection mark in one layer, under real CKKS."""

import argparse
from pathlib import Path

import numpy as np
from studies import deal, idx_arrays, run, scratch, spread

import silomark

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("images", type=Path, help="an MNIST IDX file, with its labels beside it")
parser.add_argument("--runs", type=int, default=5)
options = parser.parse_args()

x, y = idx_arrays(options.images)
chosen = np.isin(y, (3, 8))
marks = {
    "with": {"method": "projection", "projection": {"bits": 16}},
    "without": {"enabled": False},
}
found = {name: ([], []) for name in marks}
for seed in range(options.runs):
    with scratch() as folder:
        sites = deal(folder, x[chosen], y[chosen], 10, seed)
        for name, (accuracies, rates) in found.items():
            report, model = run(
                folder / name,
                sites,
                seed=seed,
                model={"kind": "linear"},
                training={"fraction": 0.5, "local_epochs": 5},
                aggregation={"mode": "ckks"},
                watermark=marks[name],
            )
            accuracies.append(report.accuracy)
            rates.append(silomark.verify(model, folder / "with/coordinator/owner.key").wdr)
print(f"{chosen.sum():,} images")
for name, (accuracies, rates) in found.items():
    print(f"{name} the mark: accuracy {spread(accuracies)}, WDR {spread(rates, 2)}")
