import json

import numpy as np
import pytest
import skops.io
import torch
from helpers import cli_json, copy_of, patients
from scipy import stats
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from torch import nn

import silomark
from silomark import estimators
from silomark.risk.membership import measure

X, Y = make_classification(900, 6, n_informative=4, n_classes=3, flip_y=0.4, random_state=0)
MEMBERS, OTHERS, UNSEEN = ((X[n::3], Y[n::3]) for n in range(3))


def audited(model, folder, members=MEMBERS, others=OTHERS, **options):
    return silomark.audit(model, members, others, folder, shadows=6, **options)


def test_measures_agree_with_scikit_learn_and_show_no_rate_that_the_sample_cannot():
    members, others = stats.norm.rvs([[1], [0]], size=(2, 283), random_state=0).round(1)
    found = measure(members, others)
    assert found.auc == pytest.approx(roc_auc_score([1] * 283 + [0] * 283, [*members, *others]))
    assert found.interval[0] < stats.norm.cdf(2**-0.5) < found.interval[1]
    assert [rate.false_positives for rate in found.rates] == [0.1]


def test_an_overfitted_pipeline_is_caught_from_files(tmp_path):
    frames = [patients(300, seed).assign(outcome=np.arange(300) % 2) for seed in (1, 2)]
    frames[0].loc[0, "outcome"] = 2  # A class that some shadows never meet.
    encoder = make_column_transformer((OneHotEncoder(), ["smoker"]), remainder="passthrough")
    model = make_pipeline(encoder, RandomForestClassifier(15, random_state=0))
    model.fit(frames[0].iloc[:, :-1], frames[0].outcome)
    skops.io.dump(model, tmp_path / "forest.skops")
    frames[0].to_csv(tmp_path / "in.csv", index=False, sep=";", decimal=",")
    frames[1].iloc[:, ::-1].to_csv(tmp_path / "out.csv", index=False)
    rows = "--members", tmp_path / "in.csv", "--non-members", tmp_path / "out.csv"
    words = "audit", tmp_path / "forest.skops", *rows, "--label", "outcome", "--shadows", 8
    found = cli_json(*words, "--out", tmp_path / "audit")
    assert found["membership"]["auc"] > 0.85 and found["risk"] == "high"
    assert "epsilon" in found["mitigation"] and len(found["scenarios"]) == 9
    assert found["attributes"]["smoker"]["found"] and found["memorisation"]["auc"] > 0.7
    assert found["attributes"]["smoker"]["with_model"] < 0.9
    exposed = tmp_path / "audit/exposed-rows.csv"
    assert exposed.stat().st_mode & 0o777 == 0o600 and len(exposed.read_text().split()) == 101
    assert str(frames[0].cost[5]) not in (tmp_path / "audit/audit.html").read_text()
    assert "--force" in cli_json(*words, "--out", tmp_path / "audit", code=2)["error"]


def test_a_skops_file_never_runs_foreign_code(tmp_path):
    skops.io.dump(make_pipeline(FunctionTransformer(json.dumps)), tmp_path / "model.skops")
    with pytest.raises(silomark.SilomarkError, match=r"json\.dumps"):
        audited(tmp_path / "model.skops", tmp_path)


def test_a_tree_whose_branches_lead_outside_it_is_refused(tmp_path):
    tree = DecisionTreeClassifier().fit(*MEMBERS)
    tree.tree_.children_left[0] = 10**9
    skops.io.dump(tree, tmp_path / "model.skops")
    with pytest.raises(silomark.SilomarkError, match="tree"):
        audited(tmp_path / "model.skops", tmp_path)


@pytest.mark.parametrize("model", [DecisionTreeClassifier(random_state=0), SVC(gamma=5)])
def test_a_model_that_never_saw_the_members_is_cleared(tmp_path, model):
    report = audited(model.fit(*UNSEEN), tmp_path)
    assert report.risk == "none found" and not report.warnings
    assert audited(model.fit(*MEMBERS), tmp_path, force=True).risk == "high"


def test_a_private_model_is_within_its_bound(tmp_path):
    model = estimators.RandomForestClassifier(epsilon=1, bounds=(-5, 5)).fit(*MEMBERS)
    found = audited(model, tmp_path).membership
    assert found.auc < found.most_auc == pytest.approx(0.731, abs=1e-3)


def test_a_regression_and_unlike_non_members(tmp_path):
    members, others = (X[:300], X[:300, 0] + Y[:300]), (X[300:600], 3 * X[300:600, 0] + 9)
    report = audited(DecisionTreeRegressor().fit(*members), tmp_path, members, others)
    assert report.membership.auc > 0.95 and "differ even" in report.warnings[0]


def test_a_module_that_memorised_images(tmp_path):
    x, y = torch.rand(120, 1, 8, 8), torch.arange(120) % 4
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4))
    for _ in range(300):
        model.zero_grad()
        nn.functional.cross_entropy(model(x[:60]), y[:60]).backward()
        torch._foreach_sub_(
            [p.data for p in model.parameters()], [p.grad / 3 for p in model.parameters()]
        )
    datasets = (torch.utils.data.TensorDataset(x[s], y[s]) for s in (slice(60), slice(60, None)))
    report = audited(model, tmp_path, *datasets)
    assert report.membership.auc > 0.8 and not report.attributes


def test_one_of_our_own_models(run, audit_of_run):
    found = json.loads((audit_of_run / "audit.json").read_text())
    assert found["members"] == 150 and set(found["attributes"]) >= {"age", "smoker"}
    assert silomark.verify(copy_of(run), run / "coordinator/owner.key").marked
