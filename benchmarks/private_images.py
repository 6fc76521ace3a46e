"""Fashion-MNIST at epsilon 3, scored on its own 10,000 test images."""

import argparse
from pathlib import Path

from studies import deal, idx_arrays, run, scratch

import silomark

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="holds Fashion-MNIST's IDX files")
parser.add_argument("--sites", type=int, default=1, help="several train masked and marked")
options = parser.parse_args()
alone, builder = options.sites == 1, "networks:tanh_cnn"
# Batch, rate, clip and epochs are those of Tramèr and Boneh 2021 for this network.
training = {"rounds": 8 if alone else 20, "local_epochs": 5 if alone else 2, "workers": 1}
training |= {"batch_size": 2048 // options.sites, "learning_rate": 4.0 / options.sites**0.5}

with scratch() as folder:
    x, y = idx_arrays(options.folder / "train-images-idx3-ubyte.gz")
    report, model = run(
        folder / "run",
        deal(folder, x, y, options.sites),
        data={"test_share": 0.005},
        model={"kind": builder},
        training=training,
        aggregation={"min_sites": min(3, options.sites)},
        watermark={"enabled": not alone},
        privacy={"epsilon": 3, "clip": 0.1, "bounds": {"x": [0, 255]}},
    )
    scored = silomark.evaluate(model, options.folder / "t10k-images-idx3-ubyte.gz", builder=builder)
    spent = silomark.ledger(folder / "site-0.npz").epsilon
    print(f"accuracy {scored.accuracy}, epsilon {spent:.3f}, {report.seconds} s, {report.verdict}")
