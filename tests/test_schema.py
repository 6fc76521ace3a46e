import numpy as np
import pytest
from helpers import cli, cli_json, copy_of, patients, table_study, write_sites
from hypothesis import given
from hypothesis import strategies as st
from sklearn.preprocessing import StandardScaler

import silomark
from silomark.data.scaling import Scaling, moments
from silomark.data.schema import Schema
from silomark.jobs.preparing import prepare_study
from silomark.models.weights import read_model
from silomark.study.settings import DataSettings
from silomark.training.card import ModelCard


@given(
    offset=st.sampled_from([0, 1e-6, -50, 1e12]), cut=st.integers(1, 59), seed=st.integers(0, 99)
)
def test_pooled_sums_give_scikit_learns_scaling(offset, cut, seed):
    random = np.random.default_rng(seed)
    x = offset + random.normal(size=(60, 4))
    x[random.random(x.shape) < 0.2] = np.nan
    x[:, 2], x[:, 3] = 0.1, np.nan
    schema = Schema(form="array", shape=(4,), data=DataSettings(classes=(0, 1)))
    sites = [moments(x, None, rows, schema) for rows in np.split(np.arange(60), [cut])]
    scaling = Scaling.from_moments([a + b for a, b in zip(*sites, strict=True)], schema)
    reference = StandardScaler().fit(x[:, :2] - offset)
    np.testing.assert_allclose(scaling.mean[:2], reference.mean_ + offset, rtol=1e-12, atol=1e-12)
    np.testing.assert_allclose(scaling.gain[:2], 1 / reference.scale_, rtol=1e-9)
    assert scaling.gain[2:] == (0, 0)
    assert np.isfinite(scaling.inputs(x)).all()


def test_statistics_under_encryption_are_those_of_the_pooled_training_rows(run, tmp_path):
    holdings = prepare_study(table_study(tmp_path)).holdings.values()
    pooled = np.concatenate([holding.batch(holding.train, None)[0] for holding in holdings])
    scaling = ModelCard.read(read_model(copy_of(run))[1], "the copy").scaling
    np.testing.assert_allclose(scaling.mean, pooled.mean(axis=0), rtol=1e-12)
    np.testing.assert_allclose(scaling.gain[:3], 1 / pooled.std(axis=0)[:3], rtol=1e-12)


def test_site_may_lack_a_category_or_a_class_and_a_column_may_be_constant(tmp_path):
    frames = [patients(120, seed).assign(unit=7) for seed in range(3)]
    frames[0] = frames[0].query("smoker != 'current' and outcome == 'well'")
    frames[2] = frames[2].head(3)
    report = silomark.train(
        table_study(tmp_path, frames=frames, training={"rounds": 10}), tmp_path / "r"
    )
    assert report.sites["south"] == 2
    assert (
        silomark.evaluate(copy_of(tmp_path / "r"), patients(500, 9).assign(unit=8)).accuracy > 0.75
    )


def test_one_patients_rows_stay_on_one_side_at_every_site(tmp_path):
    random = np.random.default_rng(0)
    frames = [patients(400, seed).assign(who=random.integers(300, size=400)) for seed in range(3)]
    prepared = prepare_study(table_study(tmp_path, frames=frames, data={"patient_id": "who"}))
    train, test = set(), set()
    for frame, holding in zip(frames, prepared.holdings.values(), strict=True):
        train |= set(frame.who.iloc[holding.train])
        test |= set(frame.who.iloc[holding.test])
    assert not train & test
    assert 0.12 < len(test) / len(train | test) < 0.28
    assert "who" not in prepared.schema.data.features


def test_init_leaves_out_what_should_not_be_learnt_and_says_so(tmp_path):
    frames = []
    for seed in range(3):
        frame = patients(90, seed)
        frames.append(
            frame.assign(
                **{"Patient ID": np.arange(90) // 2 + 1000 * seed, "line": np.arange(90)},
                seen=[f"{day % 28 + 1}/0{seed + 1}/2020" for day in range(90)],
                remark=[f"said {seed} {row} words" for row in range(90)],
                grade=np.where(frame.outcome == "ill", 4, 1) + np.arange(90) % 3,
                **{'odd "name"\x7f': ["=1+1", "b\\"] * 45},
            )
        )
    frames[0]["extra"] = 1.5
    write_sites(tmp_path, frames)
    out = tmp_path / "studies" / "study.toml"
    draft = cli_json("init", tmp_path, "--label", "Outcome", "--out", out)
    assert list(draft["features"]) == ["age", "pressure", "cost", "smoker", 'odd "name"\x7f']
    assert set(draft["left_out"]) == {"Patient ID", "line", "seen", "remark", "grade", "extra"}
    assert "'grade' gives the label away" in draft["warnings"][0]
    assert silomark.load_study(out).data.patient_id == "Patient ID"
    assert '# grade = "number"' in out.read_text()
    assert 0.7 < cli_json("train", out, "--out", tmp_path / "run")["accuracy"] < 0.99
    assert "--force" in cli("init", tmp_path, "--label", "outcome", "--out", out).stderr


def test_init_names_columns_positives_and_missing_codes(tmp_path):
    paths = [tmp_path / f"processed.{site}.data" for site in ("a", "b", "c")]
    for seed, path in enumerate(paths):
        frame = patients(60, seed).assign(outcome=np.arange(60) % 4)
        frame.loc[:4, "cost"] = 0
        frame.to_csv(path, index=False, header=False)
    words = ["init", *paths, "--label", "y", "--out", tmp_path / "s.toml"]
    assert "--columns" in cli(*words).stderr
    options = ["--columns", "age,bp,cost,smoker,y", "--positive", "1,2,3", "--missing", "cost=0"]
    draft = cli_json(*words, *options)
    assert (list(draft["sites"]), draft["classes"]) == (["a", "b", "c"], [0, 1])
    assert draft["notes"] == ["15 missing cells will get their column's pooled mean."]


def test_study_without_init_warns_of_a_leak(tmp_path):
    frames = [patients(60, seed).assign(copy=lambda f: f.outcome) for seed in range(3)]
    assert (
        "'copy' gives the label away"
        in silomark.dry_run(table_study(tmp_path, frames=frames)).warnings[0]
    )


@pytest.mark.parametrize(
    ("labels", "answers"),
    [
        ([(1, 2)] * 3, [1, 2]),
        ([("no", "yes"), ("No", "YES"), (0, 1)], ["no", "yes"]),
        ([("FALSE", "TRUE")] * 3, ["FALSE", "TRUE"]),
        ([("-", "+")] * 3, ["+", "-"]),
        ([("01", "02")] * 3, ["01", "02"]),
    ],
)
def test_predictions_are_in_the_users_labels(tmp_path, labels, answers):
    frames = [patients(150, seed) for seed in range(3)]
    for frame, (well, ill) in zip(frames, labels, strict=True):
        frame["outcome"] = frame.outcome.map({"well": well, "ill": ill})
    silomark.train(table_study(tmp_path, frames=frames), tmp_path / "run")
    found = silomark.predict(copy_of(tmp_path / "run"), tmp_path / "north.csv")
    assert found.classes == answers
    assert np.mean(np.array(found.predictions) == frames[0].outcome) > 0.75
