"""`audit` beside SACRO-ML's LiRA, and on models that should show no risk."""

import argparse
import logging
import subprocess
import sys
import tempfile
import time
import warnings

from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.neural_network import MLPClassifier

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("part", choices=["peer", "theirs", "clean"])
parser.add_argument("where", nargs="?", help="SACRO-ML's python; for clean, the heart folder")
options = parser.parse_args()
warnings.simplefilter("ignore")
MODELS = {"forest": RandomForestClassifier(), "MLP": MLPClassifier((64,), learning_rate_init=0.01)}


def parts(seed, count=2):
    x, y = make_classification(
        500 * count, 20, n_informative=8, n_classes=4, flip_y=0.1, random_state=seed
    )
    return [(x[n::count], y[n::count]) for n in range(count)]


def ours(model, members, others):
    import silomark

    with tempfile.TemporaryDirectory() as out:
        return silomark.audit(model, members, others, out)


def theirs(model, members, others):
    from sacroml.attacks.likelihood_attack import LIRAAttack
    from sacroml.attacks.target import Target

    logging.disable()
    rows = dict(zip(("X_train", "y_train", "X_test", "y_test"), (*members, *others), strict=True))
    with tempfile.TemporaryDirectory() as out:  # The second mode reuses the first one's shadows.
        for mode in ("offline", "online-carlini"):
            attack = LIRAAttack(out, write_report=False, mode=mode)
            attack.attack(Target(model=model, **rows))
            yield mode, attack.attack_metrics[0]["AUC"]


def side_by_side(attack):
    for name, model in MODELS.items():
        members, others = parts(0)
        model.set_params(random_state=0).fit(*members)
        began = time.process_time()
        for how, auc in attack(model, members, others):
            print(f"{name}, {how}: AUC {auc:.3f}, {time.process_time() - began:.1f} s", flush=True)


def private_heart():
    import numpy as np
    from studies import heart_study, scratch

    import silomark
    from silomark.data.splitting import split

    with scratch() as folder:
        settings = heart_study(options.where, folder).model_dump(exclude_unset=True)
        study = silomark.parse_study(settings | {"privacy": {"epsilon": 1, "ledgers": folder}})
        silomark.train(study, folder)
        sides = [], []
        for site, path in study.sites.items():
            lines = np.array(path.read_text().split())
            for side, rows in zip(
                sides, split(len(lines), None, share=0.2, seed=0, site=site), strict=True
            ):
                side += lines[rows].tolist()
        for name, side in zip(("in", "out"), sides, strict=True):
            (folder / name).write_text("\n".join(side))
        return ours(folder / "sites/va/model.safetensors", folder / "in", folder / "out")


if options.part == "theirs":
    sys.exit(side_by_side(theirs))
if options.part == "peer":
    side_by_side(lambda *case: [("silomark", ours(*case).membership.auc)])
    sys.exit(subprocess.call([options.where, __file__, "theirs"]))
risks = []
for seed in range(20):
    own, members, others = parts(seed, 3)
    risks.append(ours(RandomForestClassifier(30).fit(*own), members, others).risk)
print("never saw the members:", {risk: risks.count(risk) for risk in set(risks)}, flush=True)
report = private_heart()
print("epsilon 1:", report.risk, report.membership.model_dump(exclude={"attacks"}))
