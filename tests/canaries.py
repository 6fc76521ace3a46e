"""Empirical privacy audits (Jagielski et al. 2020): run with and without a canary, and compare."""

import math
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
from scipy import stats
from torch import nn

import silomark
from silomark import estimators
from silomark.data.schema import Rows, Schema
from silomark.privacy import learner, noise, sgd
from silomark.study.settings import DataSettings
from silomark.training.holdings import RowHolding

EPSILON, DELTA = 1.0, 1e-5
_DOUBT = 1e-4


def lower_bound(release, runs):
    """An epsilon that `release(has_canary)` surely exceeds. The first third picks the test."""
    absent, present = (np.array([release(has) for _ in range(runs)]) for has in (False, True))

    def bound(sign, cut, part):
        hits, alarms = (int(np.sum(sign * found[part] >= cut)) for found in (present, absent))
        count = len(present[part])
        power = stats.beta.ppf(_DOUBT, hits, count - hits + 1) if hits else 0
        size = stats.beta.isf(_DOUBT, alarms + 1, count - alarms) if alarms < count else 1
        return math.log(max(power - DELTA, 1e-9) / size)

    trial, rest = slice(runs // 3), slice(runs // 3, None)
    cuts = np.quantile([*absent[trial], *present[trial]], np.linspace(0.02, 0.98, 25))
    best = max(((s, s * c) for s in (1, -1) for c in cuts), key=lambda t: bound(*t, trial))
    return max(0.0, bound(*best, rest))


@contextmanager
def shrunk_noise(factor=1e-3):
    def shrunk(function):
        return lambda values, scale: function(values, scale * factor)

    makers = [(noise, n) for n in ("add_gaussian", "add_laplace", "ball_laplace", "noisy_argmax")]
    with ExitStack() as stack:
        for module, name in [*makers, (sgd, "with_noise"), (learner, "with_noise")]:
            stack.enter_context(patch.object(module, name, shrunk(getattr(module, name))))
        yield


def _trained(level, sites):
    """Only the canary has a gradient. One of the sites is the watcher, and knows its own noise."""
    privacy = {"level": level, "epsilon": EPSILON, "clip": 0.01, "bounds": {"x": [-2, 2]}}
    training = {"rounds": 1, "batch_size": 4, "momentum": 0, "local_epochs": 2}
    names = dict.fromkeys("ABC", "")
    study = silomark.parse_study(
        {"owner": "-", "sites": names, "privacy": privacy, "training": training}
    )
    schema = Schema(form="array", shape=(1,), data=DataSettings(classes=(0, 1), test_share=0.01))

    def site(canary):
        x, y = np.zeros((5, 1), np.float32), np.ones(5, np.int64)
        x[0] = 100 * canary
        holding = RowHolding("A", Rows(x, y, y), schema, 0)
        made = learner.PrivateLearner("A", study, nn.Linear(1, 1, False), holding, study.privacy)
        made._releases = SimpleNamespace(once=lambda step, events, make: make())
        return made

    def weight(made):
        made.load({"weight": np.zeros((1, 1), np.float32)})
        made.train(1)
        return made.weights()["weight"].item()

    plain, marked = site(False), site(True)
    return lambda has: sum(map(weight, [marked if has else plain, *[plain] * (sites - 1)]))


def _fitted(estimator, read):
    """Ordinary rows lie at the centre, and the canary in a corner."""
    x, y = np.zeros((61, 1)), np.array([0] * 60 + [1])
    x[-1] = 1
    x_without, y_without = x[:-1], y[:-1]
    return lambda has: np.sum(read(estimator.fit(*((x, y) if has else (x_without, y_without)))))


def audits():
    """For each mechanism, a function from whether the canary is there to one telling number."""
    box = {"epsilon": EPSILON, "bounds": (-1, 1)}
    labelled = box | {"classes": [0, 1]}

    def corner(fitted):
        return fitted.predict_proba([[1.0]])[0, 1]

    def slope(fitted):
        return fitted.coef_

    return {
        "DP-SGD": _trained("record", 1),
        "DP-FedAvg": _trained("site", 2),
        **{
            f"{kind.__name__}, {method}": _fitted(kind(method=method, **labelled), slope)
            for kind in (estimators.LogisticRegression, estimators.LinearSVC)
            for method in ("objective", "output")
        },
        "LinearRegression": _fitted(
            estimators.LinearRegression(target_bounds=(-1, 1), **box), slope
        ),
        "GaussianNB": _fitted(estimators.GaussianNB(**labelled), lambda fit: fit.theta_[1]),
        "DecisionTreeClassifier": _fitted(estimators.DecisionTreeClassifier(**labelled), corner),
        "RandomForestClassifier": _fitted(
            estimators.RandomForestClassifier(n_estimators=2, **labelled), corner
        ),
        "KMeans": _fitted(estimators.KMeans(1, **box), lambda fit: fit.cluster_centers_),
        "GaussianMixture": _fitted(
            estimators.GaussianMixture(max_iter=1, **box), lambda fit: fit.means_
        ),
    }
