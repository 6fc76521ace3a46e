"""Tables 4 and 5 and Figure 3 of Lansari et al. 2024: ResNet-18 on CIFAR-10, under real CKKS.

The defaults are scaled down. `--full` is the paper's setting, and takes days on a small machine.
"""

import argparse
from pathlib import Path

import numpy as np
from studies import deal, study

import silomark
from silomark.attacks.anyone import pruned
from silomark.attacks.thief import Thief
from silomark.data.images import Images
from silomark.data.schema import Schema
from silomark.jobs.preparing import prepare_study
from silomark.models.weights import read_model, write_model
from silomark.study.settings import DataSettings

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("cifar", type=Path, help="holds train/CLASS/*.jpg and test/CLASS/*.jpg")
parser.add_argument("work", type=Path, help="keeps the runs, so that the experiment can resume")
parser.add_argument("--full", action="store_true")
options = parser.parse_args()
every, rounds, local_epochs, tuning_epochs = (1, 100, 5, 100) if options.full else (5, 12, 1, 3)
PLAIN = {"mode": "plain"}
RUNS = {
    "unmarked": {"watermark": {"enabled": False}, "aggregation": PLAIN},
    "additive": {"aggregation": {"mode": "ckks"}},
    "projection": {"watermark": {"method": "projection", "fingerprints": False}},
    "relu": {
        "watermark": {
            "method": "projection",
            "fingerprints": False,
            "projection": {"loss": "relu"},
        },
        "aggregation": PLAIN,
    },
}


def arrays(part, every=1):
    images = Images(options.cifar / part, DataSettings())
    images.keep(np.arange(len(images)) % every == 0)
    schema = Schema(form="array", shape=(3, 32, 32), data=DataSettings())
    return images.inputs(schema)[0], images.labels().cells.to_numpy(str)


options.work.mkdir(exist_ok=True)
sites, test = deal(options.work, *arrays("train", every), 10), options.work / "test.npz"
np.savez(test, **dict(zip("xy", arrays("test"), strict=True)))
training = {"rounds": rounds, "local_epochs": local_epochs, "fraction": 0.5}
for name, settings in RUNS.items():
    plan = study(sites, model={"kind": "resnet18"}, training=training, **settings)
    report = silomark.train(plan, options.work / name, resume=True)
    model = options.work / name / "sites/site-0/model.safetensors"
    print(
        f"{name}: accuracy {silomark.evaluate(model, test).accuracy}, WDR {report.wdr}", flush=True
    )

# As in the paper, the thief has every site's training rows.
everything = deal(options.work / "pooled", *arrays("train", every), 1)
prepared = prepare_study(
    study(everything, model={"kind": "resnet18"}, aggregation={"min_sites": 1})
)
learner = prepared.learner("site-0")
learner.adopt(learner.statistics())
thief = Thief(learner, prepared.layout.matrices)
for name in ("additive", "projection"):
    stolen, metadata = read_model(options.work / name / "sites/site-0/model.safetensors")
    key = silomark.load_key(options.work / name / "coordinator/owner.key")
    attacked = {f"{share:.0%} pruned": pruned(thief, stolen, share) for share in (0.5, 0.7, 0.9)}
    attacked[f"{tuning_epochs} epochs at 0.01"] = thief.tuned(stolen, tuning_epochs, 0.01)
    for attack, weights in attacked.items():
        write_model(options.work / "attacked", weights, metadata)
        accuracy = silomark.evaluate(options.work / "attacked", test).accuracy
        print(
            f"{name}, {attack}: accuracy {accuracy}, WDR {silomark.verify(weights, key).wdr}",
            flush=True,
        )
