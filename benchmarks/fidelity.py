"""What mark and fingerprints cost on Fashion-MNIST: the same study with them and without."""

import argparse
from pathlib import Path

from studies import deal, idx_arrays, run, scratch, spread

import silomark

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="holds Fashion-MNIST's four IDX files")
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--rounds", type=int, default=15)
options = parser.parse_args()

x, y = idx_arrays(options.folder / "train-images-idx3-ubyte.gz")
test = options.folder / "t10k-images-idx3-ubyte.gz"
accuracies = {True: [], False: []}
for seed in range(options.seeds):
    with scratch() as folder:
        sites = deal(folder, x, y, 5, seed)
        for marked in accuracies:
            report, model = run(
                folder / str(marked),
                sites,
                seed=seed,
                training={"rounds": options.rounds},
                aggregation={"mode": "ckks"},
                watermark={"enabled": marked},
            )
            accuracies[marked].append(silomark.evaluate(model, test).accuracy)
            line = f"seed {seed}, marked {marked}: accuracy {accuracies[marked][-1]}"
            if marked:
                line += f", WDR {report.wdr}, z {report.verdict.score:.1f}"
                line += f", pilot {report.history[-1].predicted_score}"
            print(line, f"({report.parameters:,} parameters, {report.seconds:.0f} s)", flush=True)
print(f"marked {spread(accuracies[True])}, unmarked {spread(accuracies[False])}")
