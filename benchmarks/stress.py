"""The whole `stress` grid on a 235,000-weight MLP, trained at five sites with weight decay."""

import argparse
from pathlib import Path

from studies import deal, idx_arrays, scratch, study

import silomark
from silomark.report.wording import stress_findings

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("images", type=Path, help="an IDX file, with its labels beside it")
parser.add_argument("--rows", type=int, default=10_000)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--uneven", action="store_true", help="the last site holds half of the rows")
parser.add_argument("--out", type=Path, help="keep the page here")
options = parser.parse_args()

x, y = (array[: options.rows] for array in idx_arrays(options.images))
with scratch() as folder:
    shares = [1, 1, 1, 1, 4] if options.uneven else 5
    plan = study(
        deal(folder, x, y, shares, options.seed),
        seed=options.seed,
        model={"kind": "mlp", "hidden": [256, 128]},
        training={"weight_decay": 5e-4},
    )
    silomark.train(plan, folder / "run")
    copy, key = folder / "run/sites/site-0/model.safetensors", folder / "run/coordinator/owner.key"
    report = silomark.stress(copy, key, plan, options.out or folder, force=True)
print(f"one site alone: {report.alone}")
for attack in report.attacks:
    named = {site: round(score) for site, score in attack.named.items()}
    print(
        f"{attack.name + ', ' + attack.setting:55} {attack.quality}{'*' * (not attack.worth_it)}"
        f" z {attack.score:5.1f} WDR {attack.wdr:.2f} {named} {attack.innocents_accused or ''}"
    )
print(*(finding.text for finding in stress_findings(report)), sep="\n")
