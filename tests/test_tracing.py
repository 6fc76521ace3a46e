import json

import numpy as np
import pytest
from helpers import SITES, cli, cli_json, copy_of, key_of, largest_gap, random_weights, table_study
from pydantic import SecretStr
from scipy import stats

import silomark
from silomark.errors import ModelError, OwnerKeyError
from silomark.models.weights import read_model
from silomark.watermark.fingerprints import Fingerprints
from silomark.watermark.key import Recipient
from silomark.watermark.study_marks import StudyMarks
from silomark.watermark.suspect import Suspect
from silomark.watermark.target import ClearModel
from silomark.watermark.tracing import Scores

START = random_weights(width=512)
ROUNDS = 12


def study_key(rows):
    sites = [
        Recipient(name=f"s{n}", copies="1" * ROUNDS, rows=count) for n, count in enumerate(rows)
    ]
    return silomark.create_key(START, owner="Test").remembering(sites)


def mixed(key, *terms):
    """The start, plus so much of each (site, round)'s fingerprint."""
    weights = {name: array.copy() for name, array in START.items()}
    for factor, site, round_number in terms:
        Fingerprints(key, ROUNDS).add_to(weights, site, round_number, factor)
    return weights


def names(model, key, **options):
    return sorted(found.recipient for found in silomark.trace(model, key, **options).accused)


@pytest.mark.parametrize("site", SITES)
def test_each_sites_copy_traces_to_that_site_alone(run, site):
    words = "trace", copy_of(run, site), "--key", key_of(run), "--data", run.parent / "north.csv"
    (found,) = cli_json(*words)["accused"]
    assert (found["recipient"], found["rounds"][1]) == (site, 10)
    assert found["p_value"] < 1e-30


def test_the_start_traces_to_nobody(run):
    result = cli("trace", run / "coordinator/start.safetensors", "--key", key_of(run), "--json")
    assert (result.exit_code, json.loads(result.stdout)["accused"]) == (1, [])


@pytest.mark.parametrize("round_number", [1, 5, ROUNDS])
def test_copy_from_any_round_is_traced_and_proves_ownership(round_number):
    key = study_key([100] * 4)
    copy = mixed(key, (1, "s2", round_number))
    (found,) = silomark.trace(copy, key).accused
    assert (found.recipient, found.rounds) == ("s2", (round_number, round_number))
    assert silomark.verify(copy, key).view.startswith("a fingerprint")


def test_neither_averaging_nor_subtracting_own_copies_helps():
    key = study_key([100] * 4)
    late = [(1 / 6, "s1", number) for number in range(7, 13)]
    early = [(-1 / 3, "s1", number) for number in range(1, 4)]
    assert names(mixed(key, *late), key) == names(mixed(key, *late, *early), key) == ["s1"]


def test_three_colluders_among_ten_and_one_leaker_among_a_hundred():
    key = study_key([100] * 10)
    assert names(mixed(key, *((1 / 3, f"s{n}", 9) for n in (1, 4, 7))), key) == ["s1", "s4", "s7"]
    key = study_key([100] * 100)
    assert names(mixed(key, (1, "s58", ROUNDS)), key) == ["s58"]


@pytest.mark.parametrize("rows", [[100] * 5, [100, 100, 100, 100, 1200]])
def test_reversed_trace_of_training_blames_nobody(rows):
    key = study_key(rows)
    shares = np.array(rows) / sum(rows)
    trace = [(0.15 * share, f"s{n}", t) for n, share in enumerate(shares) for t in range(1, ROUNDS)]
    reversed_drift = mixed(key, *trace)
    assert Scores(Suspect(reversed_drift, key).views(), key).strongest().score > 15
    assert names(reversed_drift, key) == []
    assert names(mixed(key, *trace, (1, "s0", ROUNDS)), key) == ["s0"]


def test_innocent_p_values_are_no_smaller_than_uniform():
    like = study_key([100] * 3).remembering([Recipient(name="customer")])
    like = like.model_copy(update={"carriers": like.carriers[1:]})
    views, p_values = Suspect(random_weights(1, 512), like).views(), []
    for number in range(150):
        seeds = like.seeds | {"fingerprint": SecretStr(f"{number:064x}")}
        p_values.append(Scores(views, like.model_copy(update={"seeds": seeds})).strongest().p_value)
    assert stats.kstest(p_values, "uniform", alternative="greater").pvalue > 0.01
    assert min(p_values) < 0.5


@pytest.mark.parametrize("method", ["additive", "projection"])
def test_fingerprints_leave_the_next_aggregate_exactly(tmp_path, method):
    """Sites that only decay what they get must end where they would without fingerprints."""
    rows, key, results = {"north": 3, "east": 500, "south": 90}, None, []
    for fingerprints in (True, False):
        mark = {"method": method, "fingerprints": fingerprints}
        study = table_study(tmp_path, watermark=mark, training={"weight_decay": 0.05})
        key = key or silomark.create_key(START, owner="Test", scheme=method)
        marks = StudyMarks(study, key, START)
        model = {name: array.astype(np.float64) for name, array in marks.start.items()}
        for number in (1, 2, 3):
            average = {name: 0 * array for name, array in model.items()}
            for site, count in rows.items():
                own = (number > 1 and marks.fingerprint(site, number - 1)) or {}
                kept = count / 593 * study.training.shrinkage(number, count)
                average = {n: a + kept * (model[n] + own.get(n, 0)) for n, a in average.items()}
            marks.remark(
                ClearModel(average), number, rows, last_marked=number - 1, boost=0, predicted=None
            )
            model = average
        results.append(model)
    assert largest_gap(*results) < 1e-7


def test_only_copies_that_were_sent_are_remembered(tmp_path):
    study = table_study(
        tmp_path, training={"fraction": 0.5, "rounds": 6}, aggregation={"min_sites": 2}
    )
    silomark.train(study, tmp_path / "run")
    sites = silomark.load_key(key_of(tmp_path / "run")).sites
    assert [sum(site.copies[n] == "1" for site in sites) for n in range(6)] == [2] * 5 + [3]
    assert names(copy_of(tmp_path / "run", "south"), key_of(tmp_path / "run")) == ["south"]


def test_small_model_is_refused_with_the_choices_unless_it_is_the_papers(tmp_path):
    small = {"hidden": [40, 40]}
    with pytest.raises(ModelError, match=r"need 5,000.*fingerprints = false"):
        silomark.dry_run(table_study(tmp_path, model=small))
    paper = {"method": "projection", "projection": {"bits": 16}}
    assert (
        "cannot be traced"
        in silomark.dry_run(table_study(tmp_path, model=small, watermark=paper)).notes[0]
    )
    silomark.train(
        table_study(tmp_path, model=small, watermark={"fingerprints": False}), tmp_path / "r"
    )
    with pytest.raises(OwnerKeyError, match="nobody to trace"):
        silomark.trace(copy_of(tmp_path / "r"), key_of(tmp_path / "r"))


def test_customers_and_their_collusion(tmp_path):
    key, customers = tmp_path / "k", [f"Clinic {number}" for number in range(10)]
    for name in customers:
        silomark.mark(START, key, tmp_path / name, recipient=name)
    copies = [read_model(tmp_path / name)[0] for name in customers]
    assert names(copies[6], key) == ["Clinic 6"]
    averaged = {name: sum(copy[name] for copy in copies[:3]) / 3 for name in START}
    assert names(averaged, key) == names(averaged, key, reference=START) == customers[:3]
    with pytest.raises(ModelError, match="fingerprint of 'Clinic 6'"):
        silomark.mark(copies[6], key, tmp_path / "passed on", recipient="Another")
    assert len(silomark.load_key(key).recipients) == 10


def test_customers_copy_of_a_studys_model_never_points_to_a_site(run, tmp_path):
    key, start = tmp_path / "owner.key", run / "coordinator/start.safetensors"
    key.write_bytes(key_of(run).read_bytes())
    cli_json("mark", copy_of(run), "--key", key, "--out", tmp_path / "m", "--recipient", "Buyer")
    assert names(tmp_path / "m", key, reference=start, data=run.parent / "east.csv") == ["Buyer"]
    assert names(copy_of(run), key) == ["north"]
    with pytest.raises(OwnerKeyError, match="is a site"):
        silomark.mark(copy_of(run), key, tmp_path / "n", recipient="EAST")


def test_stress_reports_the_fixed_grid_and_blames_no_innocent(stressed):
    report = json.loads((stressed / "stress.json").read_text())
    attacks = {(attack["name"], attack["setting"]): attack for attack in report["attacks"]}
    assert report["thief"] == "east"
    assert {name for name, _ in attacks} >= {
        *("Fine-tuning", "Weight decay", "New head", "Magnitude pruning", "Structured pruning"),
        *("Quantisation", "Noise", "Low rank", "Overwriting", "Permuting", "Rescaling"),
        *("Distillation", "Averaging", "Subtracting", "Extrapolating", "Reversing idle weights"),
        *("Drowning idle weights", "Doctoring", "Colluding"),
    }
    assert not any(attack["innocents_accused"] for attack in attacks.values())
    assert not attacks["Distillation", "20 epochs"]["marked"]
    assert (
        attacks["Permuting", "neurons and channels"]["quality"] == report["attacks"][0]["quality"]
    )
    for survived in (
        ("Magnitude pruning", "90%"),
        ("Quantisation", "4 bits"),
        ("Averaging", "its last 10 copies"),
    ):
        assert attacks[survived]["marked"]
        assert list(attacks[survived]["named"]) == ["east"]
