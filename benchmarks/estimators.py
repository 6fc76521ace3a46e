"""The private estimators beside diffprivlib's, on the same splits, bounds and epsilons.

diffprivlib needs an older scikit-learn, so it runs in an environment of its own.
"""

import argparse
import json
import subprocess
import sys
import warnings

import numpy as np
from sklearn import datasets
from sklearn.model_selection import train_test_split

EPSILONS = (0.1, 0.3, 1, 3, 10)
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("python", nargs="?", help="of an environment with diffprivlib")
parser.add_argument("--seeds", type=int, default=20)
parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
options = parser.parse_args()
warnings.simplefilter("ignore")

CLASSES = {
    "breast cancer": datasets.load_breast_cancer(return_X_y=True),
    "wine": datasets.load_wine(return_X_y=True),
    "made, 5,000 rows": datasets.make_classification(5000, 10, n_informative=5, random_state=0),
}
NUMBERS = {
    "diabetes": datasets.load_diabetes(return_X_y=True),
    "made, 5,000 rows": datasets.make_regression(5000, 8, noise=30, random_state=0),
}
CLUSTERS = {
    "iris": datasets.load_iris(return_X_y=True),
    "made, 5,000 rows": datasets.make_blobs(5000, 4, centers=3, random_state=0),
}
TASKS = dict.fromkeys(
    ("LogisticRegression", "GaussianNB", "DecisionTreeClassifier", "RandomForestClassifier"),
    CLASSES,
) | {"LinearRegression": NUMBERS, "KMeans": CLUSTERS}


def estimator(name, epsilon, x, y):
    box, labels = (x.min(axis=0), x.max(axis=0)), np.unique(y)
    given = {"bounds": box} | ({"n_clusters": 3} if name == "KMeans" else {})
    if not options.as_peer:
        from silomark import estimators

        given |= {"target_bounds": (y.min(), y.max())} if name == "LinearRegression" else {}
        return getattr(estimators, name)(epsilon=epsilon, **given)
    from diffprivlib import models

    special = {
        "LogisticRegression": {"data_norm": np.linalg.norm(x, axis=1).max()},
        "LinearRegression": {"bounds_X": box, "bounds_y": (y.min(), y.max())},
    }
    given |= {"classes": labels} if "Classifier" in name else {}
    return getattr(models, name)(epsilon=epsilon, **special.get(name, given))


def score(name, epsilon, x, y, seed):
    """Accuracy, or the share of variance explained. Every column runs from -1 to 1."""
    x = 2 * (x - x.min(axis=0)) / np.ptp(x, axis=0) - 1
    train, test, known, hidden = train_test_split(x, y, random_state=seed)
    fitted = estimator(name, epsilon, x, y).fit(train, known)
    if name != "KMeans":
        return max(-1, fitted.score(test, hidden))
    gaps = ((test[:, None] - fitted.cluster_centers_) ** 2).sum(axis=2).min(axis=1)
    return max(-1, 1 - gaps.mean() / test.var(axis=0).sum())


found = {
    f"{name}, {title}": [
        np.mean([score(name, epsilon, *data, seed) for seed in range(options.seeds)])
        for epsilon in EPSILONS
    ]
    for name, sets in TASKS.items()
    for title, data in sets.items()
}
if options.as_peer:
    sys.exit(print(json.dumps(found)))
peer = [options.python, __file__, "--as-peer", "--seeds", str(options.seeds)]
theirs = json.loads(subprocess.check_output(peer)) if options.python else found
for case, ours in found.items():
    cells = (f"{a:.2f} / {b:.2f}" for a, b in zip(ours, theirs[case], strict=True))
    print(f"| {case} | {' | '.join(cells)} |")
