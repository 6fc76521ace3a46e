"""Fine-tunes a pretrained ResNet-18 with a new head under CKKS, on folders of CIFAR-10 images."""

import argparse
import shutil
from pathlib import Path

from studies import run, scratch

import silomark
from silomark.models.weights import read_model

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("cifar", type=Path, help="holds train/CLASS/*.jpg and test/CLASS/*.jpg")
parser.add_argument("weights", type=Path, help="model.safetensors of timm/resnet18.a1_in1k")
parser.add_argument("--images", type=int, default=3000)
parser.add_argument("--rounds", type=int, default=5)
options = parser.parse_args()


def subset(part, into, picked):
    for kind in (options.cifar / part).iterdir():
        (into / kind.name).mkdir(parents=True)
        for image in sorted(kind.iterdir())[picked]:
            shutil.copy(image, into / kind.name)
    return into


with scratch() as folder:
    each = options.images // 10
    sites = {f"site-{n}": subset("train", folder / str(n), slice(n, each, 3)) for n in range(3)}
    test = subset("test", folder / "test", slice(200))
    for marked in (True, False):
        report, model = run(
            folder / f"run-{marked}",
            sites,
            data={"image_size": 64},
            model={"kind": "resnet18", "weights": options.weights},
            training={"rounds": options.rounds},
            aggregation={"mode": "ckks"},
            watermark={"enabled": marked},
        )
        before, after = read_model(options.weights)[0], read_model(model)[0]
        variances = [array for name, array in after.items() if name.endswith("running_var")]
        counter = "bn1.num_batches_tracked"
        print(
            f"marked {marked}: accuracy {silomark.evaluate(model, test).accuracy} on 2,000 test "
            f"images, WDR {report.wdr}, z {report.verdict and round(report.verdict.score)}, "
            f"{report.seconds:.0f} s; variances {min(v.min() for v in variances):.2g} to "
            f"{max(v.max() for v in variances):.4g}; counter {before[counter]} to {after[counter]} "
            f"({after[counter].dtype})",
            flush=True,
        )
