import csv
import io

import numpy as np
import pytest
from helpers import cli, cli_json, copy_of, patients, table_study
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn import metrics

import silomark
from silomark.training.metrics import Tally


@given(
    classes=st.sampled_from([2, 5]), sharpness=st.sampled_from([0.3, 1, 5]), seed=st.integers(0, 99)
)
def test_pooled_counts_give_scikit_learns_metrics(classes, sharpness, seed):
    random, tally = np.random.default_rng(seed), Tally.with_auc(classes)
    y = random.integers(classes, size=600)
    logits = sharpness * (random.normal(size=(600, classes)) + np.eye(classes)[y])
    sites = [tally.count(logits[rows], y[rows]) for rows in np.split(np.arange(600), [0, 3, 200])]
    found = tally.metrics([sum(counts) for counts in zip(*sites, strict=True)])
    chances = softmax(logits, axis=1)
    auc = metrics.roc_auc_score(y, chances[:, 1] if classes == 2 else chances, multi_class="ovr")
    assert found.auc == pytest.approx(auc, abs=2e-3)
    assert found.accuracy == pytest.approx(metrics.accuracy_score(y, logits.argmax(1)), abs=1e-4)
    assert all(group.rows >= 10 for group in found.calibration)


def test_calibration_error_of_a_known_case():
    tally = Tally(2)
    found = tally.metrics(tally.count(np.tile([0, np.log(3)], (100, 1)), np.arange(100) % 2))
    assert found.calibration_error == 0.25
    assert (found.calibration[0].predicted, found.calibration[0].observed) == (0.75, 0.5)


def test_predict_needs_only_the_model_and_the_inputs(run, tmp_path):
    frame = patients(300, seed=7)
    new = frame.drop(columns="outcome").iloc[:, ::-1].rename(columns=str.upper).assign(more="x")
    new.to_csv(tmp_path / "new.csv", index=False, sep=";", decimal=",")
    rows = list(
        csv.DictReader(io.StringIO(cli("predict", copy_of(run), tmp_path / "new.csv").stdout))
    )
    assert list(rows[0]) == ["row", "prediction", "probability_ill", "probability_well"]
    answers = [row["prediction"] for row in rows]
    assert np.mean(answers == frame.outcome) > 0.8
    assert answers == cli_json("predict", copy_of(run), tmp_path / "new.csv")["predictions"]
    assert answers == silomark.predict(copy_of(run), frame).predictions
    assert all((float(r["probability_ill"]) > 0.5) == (r["prediction"] == "ill") for r in rows)


def test_evaluate_agrees_with_scikit_learn_in_every_subgroup(run, tmp_path):
    frame = patients(400, seed=8)
    frame.to_csv(tmp_path / "new.csv", index=False)
    predicted = silomark.predict(copy_of(run), frame)
    frame["answer"], frame["chance"] = predicted.predictions, predicted.probabilities[:, 1]
    words = "evaluate", copy_of(run), tmp_path / "new.csv", "--by", "smoker", "--by", "age"
    found = cli_json(*words)
    for scores, part in [(found, frame)] + [
        (found["subgroups"]["smoker"][name], part) for name, part in frame.groupby("smoker")
    ]:
        assert scores["accuracy"] == pytest.approx(np.mean(part.answer == part.outcome), abs=1e-4)
        assert scores["auc"] == pytest.approx(
            metrics.roc_auc_score(part.outcome, part.chance), abs=2e-4
        )
    assert sum(band["rows"] for band in found["subgroups"]["age"].values()) == 400
    assert "smoker = never" in cli(*words).stdout


def test_regression_answers_in_the_targets_units(tmp_path):
    frames = [
        patients(200, seed).assign(outcome=lambda f: 1e5 + 900 * f.age + f.cost * 3)
        for seed in range(4)
    ]
    study = table_study(tmp_path, frames=frames[:3], training={"rounds": 10})
    report = silomark.train(study, tmp_path / "run")
    assert (report.task, report.accuracy, report.verdict.marked) == ("regression", None, True)
    assert report.metrics.r2 > 0.97
    values = silomark.predict(copy_of(tmp_path / "run"), frames[3]).predictions
    found = silomark.evaluate(copy_of(tmp_path / "run"), frames[3])
    assert found.rmse == pytest.approx(
        metrics.root_mean_squared_error(frames[3].outcome, values), rel=1e-3
    )
    assert found.r2 == pytest.approx(metrics.r2_score(frames[3].outcome, values), abs=1e-3)


def test_labels_stay_text_in_a_spreadsheet(tmp_path):
    frames = [patients(60, seed).replace({"ill": "=1+1", "well": "@x, y"}) for seed in range(3)]
    silomark.train(table_study(tmp_path, frames=frames), tmp_path / "run")
    printed = cli("predict", copy_of(tmp_path / "run"), tmp_path / "east.csv").stdout
    assert {row["prediction"] for row in csv.DictReader(io.StringIO(printed))} == {
        "'=1+1",
        "'@x, y",
    }


def test_missing_column_and_bare_model_are_explained(run, tmp_path):
    patients(5).drop(columns="cost").to_csv(tmp_path / "new.csv", index=False)
    assert "no column 'cost'" in cli("predict", copy_of(run), tmp_path / "new.csv").stderr
    start = run / "coordinator/start.safetensors"
    assert "site's copy" in cli("predict", start, tmp_path / "new.csv").stderr
