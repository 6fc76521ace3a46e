"""Fresh keys against innocent models: are p-values as rare as they claim?"""

import argparse

import numpy as np
from scipy import stats
from sklearn.datasets import load_digits
from studies import deal, run, scratch

import silomark
from silomark.models.weights import read_model

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--keys", type=int, default=10_000)
options = parser.parse_args()

x, y = load_digits(return_X_y=True)
with scratch() as folder:
    sites, models = deal(folder, x, y, 3), {}
    for name, settings in {
        "trained from the keys' start": {"watermark": {"enabled": False}},
        "trained from another start": {"watermark": {"enabled": False}, "seed": 1},
        "marked with another key": {},
    }.items():
        models[name] = read_model(run(folder / name, sites, **settings)[1])[0]
    start = read_model(folder / "marked with another key/coordinator/start.safetensors")[0]
models["constant"] = {name: np.full_like(array, 0.3) for name, array in start.items()}
models["all zero"] = {name: np.zeros_like(array) for name, array in start.items()}

for scheme in ("additive", "projection"):
    verdicts = {name: [] for name in models}
    for _ in range(options.keys):
        key = silomark.create_key(start, owner="Benchmark", scheme=scheme)
        for name, model in models.items():
            verdicts[name].append(silomark.verify(model, key))
    for name, found in verdicts.items():
        p = np.array([verdict.p_value for verdict in found])
        too_small = stats.kstest(p, "uniform", alternative="greater").pvalue
        print(
            f"{scheme}, {name}: {sum(verdict.marked for verdict in found)} alarms, "
            f"least p {p.min():.1e}, {np.mean(p <= 0.01):.4f} at or below 0.01, "
            f"one-sided KS against uniform p = {too_small:.2f}",
            flush=True,
        )
