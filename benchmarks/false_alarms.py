"""Fresh keys against innocent models, realignment on: are p-values as rare as they claim?"""

import argparse
import secrets

import numpy as np
from pydantic import SecretStr
from scipy import stats
from sklearn.datasets import load_digits
from studies import deal, run, scratch

import silomark
from silomark.models.weights import read_model
from silomark.watermark.key import Recipient
from silomark.watermark.suspect import Suspect
from silomark.watermark.tracing import Scores
from silomark.watermark.verdict import judge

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

sites = [Recipient(name=f"site-{number}", copies="1" * 20, rows=480) for number in range(3)]
additive = silomark.create_key(start, owner="Benchmark")
CHECKS = {
    "additive": (additive, judge),
    "projection": (
        silomark.create_key(start, owner="Benchmark", scheme="projection", bits=64),
        judge,
    ),
    # Before the allowance for fellow sites, which can only raise a p-value.
    "tracing": (additive.remembering(sites), lambda s, key: Scores(s.views(), key).strongest()),
}
for check, (like, test) in CHECKS.items():
    for name, model in models.items():
        suspect, found = Suspect(model, like, reference=start), []
        for _ in range(options.keys):
            seeds = {purpose: SecretStr(secrets.token_hex(32)) for purpose in like.seeds}
            found.append(test(suspect, like.model_copy(update={"seeds": seeds})).p_value)
        p = np.array(found)
        too_small = stats.kstest(p, "uniform", alternative="greater").pvalue
        print(
            f"{check}, {name}: {np.sum(p <= 1e-9)} alarms, least p {p.min():.1e}, "
            f"{np.mean(p <= 0.01):.4f} at or below 0.01, one-sided KS p = {too_small:.2f}",
            flush=True,
        )
