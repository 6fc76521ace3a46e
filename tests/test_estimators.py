import numpy as np
import pytest
from sklearn import datasets, linear_model, mixture, naive_bayes
from sklearn.metrics import adjusted_rand_score
from sklearn.utils.estimator_checks import check_estimator

import silomark
from silomark import estimators

X, Y = datasets.make_blobs(3000, centers=[(-4, -3), (4, -2), (0, 4)], random_state=0)
BOX = {"bounds": (-8, 8)}
# Each of these needs two fits to agree.
NOISE_MUST_FAIL = {
    "check_fit_idempotent",
    "check_supervised_y_2d",
    "check_regressors_int",
    "check_classifier_data_not_an_array",
    "check_regressor_data_not_an_array",
}


def made(name, **options):
    special = {"target_bounds": (-30, 30)} if name == "LinearRegression" else {}
    return getattr(estimators, name)(**special | options)


@pytest.mark.parametrize("name", estimators.__all__)
def test_scikit_learns_checks_pass(name):
    checked = made(name, epsilon=1e4, bounds=(-4, 4))
    results = check_estimator(checked, on_fail=None, on_skip=None)
    failed = {one["check_name"]: one["exception"] for one in results if one["status"] == "failed"}
    assert not {name: error for name, error in failed.items() if name not in NOISE_MUST_FAIL}


@pytest.mark.parametrize("name", estimators.__all__)
def test_bounds_are_never_read_from_the_data(name):
    with pytest.raises(silomark.SilomarkError, match="bounds="):
        made(name).fit(X, Y)


@pytest.mark.parametrize("name", [n for n in estimators.__all__ if n != "LinearRegression"])
def test_blobs_are_told_apart(name):
    count = {"KMeans": {"n_clusters": 3}, "GaussianMixture": {"n_components": 3}}.get(name, {})
    found = made(name, epsilon=10, **BOX, **count).fit(X, Y).predict(X)
    assert adjusted_rand_score(Y, found) > 0.9


def test_with_little_noise_they_fit_what_scikit_learn_fits():
    target = X @ [2, -1] + 3
    ours = made("LinearRegression", epsilon=1e6, **BOX).fit(X, target)
    assert np.allclose(ours.coef_, linear_model.LinearRegression().fit(X, target).coef_, atol=1e-3)
    ours, theirs = made("GaussianNB", epsilon=1e6, **BOX).fit(X, Y), naive_bayes.GaussianNB()
    assert np.allclose(ours.var_, theirs.fit(X, Y).var_, atol=1e-2)
    ours = made("GaussianMixture", n_components=3, epsilon=1e4, **BOX).fit(X, Y)
    theirs = mixture.GaussianMixture(3, random_state=0).fit(X)
    assert ours.score(X) == pytest.approx(theirs.score(X), abs=0.02)


def test_sums_fit_across_sites_that_each_hold_one_class():
    sites = {f"site {label}": (X[label == Y], Y[label == Y]) for label in range(3)}
    fitted = silomark.fit_across(made("GaussianNB", epsilon=5, classes=[0, 1, 2], **BOX), sites)
    assert fitted.score(X, Y) > 0.95
    rows = {site: own[:1] for site, own in sites.items()}
    fitted = silomark.fit_across(made("KMeans", n_clusters=3, epsilon=10, **BOX), rows)
    assert adjusted_rand_score(Y, fitted.predict(X)) > 0.9
    with pytest.raises(silomark.SilomarkError, match="built on sums"):
        silomark.fit_across(made("LinearSVC", **BOX), sites)
