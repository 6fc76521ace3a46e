"""[privacy] in a study, and each site's ledger."""

import numpy as np
import pytest
import torch
from helpers import MODES, cli_json, copy_of, key_of, largest_gap, patients, table_study
from torch import nn
from torch.utils.data import TensorDataset

import silomark
from silomark.jobs.preparing import prepare_study
from silomark.privacy.sgd import PrivateDescent

# One batch an epoch needs no sampling, whose accounting is slow.
QUICK = {"rounds": 3, "batch_size": 10_000, "learning_rate": 1.0}
BOUNDS = {"age": [30, 90], "pressure": [80, 180], "cost": [0, 9000]}


def private(folder, epsilon=3, training=QUICK, **privacy):
    privacy = {"epsilon": epsilon, "bounds": BOUNDS} | privacy
    return table_study(folder, privacy=privacy, training=training)


def spent(folder):
    return cli_json("ledger", folder / "north.csv")["epsilon"]


def test_a_private_study_learns_is_marked_and_spends_just_its_epsilon(tmp_path):
    study = table_study(tmp_path, (900,) * 3, privacy={"epsilon": 3}, training={"rounds": 4})
    report = silomark.train(study, tmp_path / "run")
    assert report.epsilon == 3 and 2.9 < spent(tmp_path) <= 3
    assert silomark.evaluate(copy_of(tmp_path / "run"), patients(500, 9)).accuracy > 0.75
    assert silomark.trace(copy_of(tmp_path / "run"), key_of(tmp_path / "run")).accused
    assert not any(record.metrics.rows for record in report.history[:-1])


@pytest.mark.parametrize(
    ("level", "mode"), [*(("record", m) for m in MODES), *(("site", m) for m in MODES[:3])]
)
def test_every_mode_runs_at_both_levels(tmp_path, level, mode):
    study = table_study(
        tmp_path,
        privacy={"level": level, "epsilon": 8},
        training=QUICK,
        aggregation={"mode": mode},
    )
    assert silomark.train(study, tmp_path / "run").verdict.marked
    assert spent(tmp_path) == pytest.approx(8, rel=0.01)


def test_the_seed_does_not_repeat_the_noise_and_studies_add_up(tmp_path):
    study, runs = private(tmp_path), [tmp_path / "first", tmp_path / "second"]
    silomark.train(study, runs[0])
    report = silomark.train(study, runs[1], key=key_of(runs[0]))
    assert largest_gap(*map(copy_of, runs)) > 1e-3
    assert 4 < spent(tmp_path) < 6 and "earlier studies" in report.warnings[0]


def test_a_budget_refuses_before_anything_is_released(tmp_path):
    study = private(tmp_path)
    cli_json("ledger", tmp_path / "south.csv", "--budget", 4)
    silomark.train(study, tmp_path / "first")
    for refused in (study, table_study(tmp_path)):
        with pytest.raises(silomark.SilomarkError, match="budget"):
            silomark.train(refused, tmp_path / "second")
        with pytest.raises(silomark.SilomarkError, match="budget"):
            silomark.stats(refused)
    assert spent(tmp_path) <= 3 and not (tmp_path / "second").exists()


def test_a_resumed_run_spends_nothing_twice_and_cannot_be_rolled_back(tmp_path):
    study, run = private(tmp_path), tmp_path / "run"

    def stop_after(rounds):
        def stop(done, _):
            if done == rounds:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            silomark.train(study, run, resume=True, on_round=stop)
        return (run / "coordinator/checkpoint.bin").read_bytes()

    first = stop_after(1)
    partway, latest = spent(tmp_path), stop_after(3)
    (run / "coordinator/checkpoint.bin").write_bytes(first)
    with pytest.raises(silomark.SilomarkError, match="released before"):
        silomark.train(study, run, resume=True)
    (run / "coordinator/checkpoint.bin").write_bytes(latest)
    silomark.train(study, run, resume=True)
    assert 0 < partway < 2 and 2.9 < spent(tmp_path) <= 3


def test_a_damaged_ledger_stops_the_study(tmp_path):
    study = private(tmp_path)
    (tmp_path / "east.csv.ledger").write_text('{"ledger": 1, "entr')
    with pytest.raises(silomark.SilomarkError, match="restore it"):
        silomark.train(study, tmp_path / "run")


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"aggregation": {"mode": "plain"}}, "part of the noise"),
        ({"aggregation": {"mode": "ckks"}, "privacy": {"colluders": 1}}, "part of the noise"),
        ({"privacy": {"colluders": 3}}, "No site would be left"),
        ({"training": {"class_weights": "balanced"}}, "each class's size"),
    ],
)
def test_what_would_break_the_bound_is_refused(tmp_path, sections, cause):
    privacy = {"level": "site", "epsilon": 1} | sections.get("privacy", {})
    with pytest.raises(silomark.SilomarkError, match=cause):
        table_study(tmp_path, **sections | {"privacy": privacy})


def test_split_noise_is_enough_after_dropouts_and_collusion():
    privacy = {"level": "site", "epsilon": 1, "colluders": 4, "dropouts": 3}
    sites = {f"s{n}": "" for n in range(40)}
    settings = {"owner": "-", "sites": sites, "privacy": privacy, "training": {"fraction": 0.5}}
    study = silomark.parse_study(settings)
    assert (study.summing.min_sites, study.honest_sites) == (17, 13)


def test_a_patient_is_drawn_whole_and_counts_once(tmp_path):
    frames = [patients(200, seed).assign(patient=np.arange(200) // 5) for seed in range(3)]
    prepared = prepare_study(table_study(tmp_path, frames=frames, data={"patient_id": "patient"}))
    holding = prepared.holdings["north"]
    descent = PrivateDescent(
        prepared.model, holding, None, None, steps=200, clip=0.1, multiplier=1e-9
    )
    batches = list(descent.batches())
    assert {len(batch) % 5 for batch in batches} == {0}
    for size, least, most in ((0, 0, 1e-6), (5, 0.005, 0.1001)):
        descent.backward(next(batch for batch in batches if len(batch) == size))
        gradient = torch.cat([p.grad.ravel() for p in prepared.model.parameters()])
        assert least <= gradient.norm() * len(holding.train) / 5 / 200 < most


def test_batchnorm_and_in_place_activations_just_work(tmp_path):
    model = nn.Sequential(nn.Linear(30, 200), nn.BatchNorm1d(200), nn.ReLU(True), nn.Linear(200, 2))
    rows = TensorDataset(torch.randn(50, 30) + 7, torch.arange(50) % 2)
    settings = {"privacy": {"epsilon": 3, "ledgers": str(tmp_path)}, "training": QUICK}
    silomark.train_module(
        model, dict.fromkeys("ABC", rows), tmp_path / "run", owner="-", settings=settings
    )
    assert not silomark.load_weights(copy_of(tmp_path / "run", "A"))["1.running_mean"].any()


def test_private_stats_are_near_the_truth_and_are_written_down(tmp_path):
    study = table_study(tmp_path, (2000,) * 3, privacy={"epsilon": 2})
    first, second = (silomark.stats(study).numbers["pressure"] for _ in range(2))
    assert first.mean != second.mean == pytest.approx(130, abs=2.5)
    assert first.variance**0.5 == pytest.approx(20, abs=3)
    assert 2.5 < spent(tmp_path) < 4
