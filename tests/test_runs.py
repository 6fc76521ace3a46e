import errno
import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest
from filelock import FileLock
from helpers import SITES, cli, cli_json, copy_of, key_of, largest_gap, patients, table_study

import silomark
from silomark.errors import FileError, ModelError, OwnerKeyError
from silomark.federation.checkpoint import load_checkpoint
from silomark.study.writing import study_text


def interrupt_at(round_number):
    def on_round(done, _):
        if done == round_number:
            raise KeyboardInterrupt

    return on_round


def interrupted(study, out, round_number=2):
    with pytest.raises(KeyboardInterrupt):
        silomark.train(study, out, on_round=interrupt_at(round_number))


def test_run_folder_holds_what_the_interface_promises(run):
    report = json.loads((run / "report.json").read_text())
    assert report["accuracy"] > 0.8
    assert report["wdr"] > 0.98
    assert report["epsilon"] is None
    assert report["parameters"] == 6 * 128 + 128 + 128 * 128 + 128 + 128 * 2 + 2
    assert 4 < report["bytes_up"] / report["parameters"] < 4.3
    assert report["metrics"]["rows"] == 30 + 20 + 12
    assert [record["round"] for record in report["history"]] == list(range(11))
    assert report["history"][-1]["predicted_score"] == pytest.approx(
        report["verdict"]["score"], abs=14
    )
    key = silomark.load_key(key_of(run))
    assert key_of(run).stat().st_mode & 0o777 == 0o600
    assert (run / "commitment.txt").read_text() == key.commitment_text()
    assert all(silomark.verify(copy_of(run, site), key).marked for site in SITES)
    assert not silomark.verify(run / "coordinator/start.safetensors", key).marked


def test_no_secret_outlives_the_run_or_strays(run):
    assert not [*run.rglob("site.key"), *run.rglob("checkpoint.bin")]
    key = silomark.load_key(key_of(run))
    for path in (path for path in run.rglob("*") if path.is_file() and path != key_of(run)):
        for secret in (key.seed("fingerprint").hex(), key.seed("mark").hex()):
            assert secret.encode() not in path.read_bytes()


def test_comparison_with_training_alone_stays_at_the_site(run):
    own = json.loads((run / "sites/south/report.json").read_text())
    assert own["alone"]["rows"] == own["together"]["rows"] == 12
    assert own["alone"] != own["together"]
    assert "alone" not in (run / "report.json").read_text()


def test_weak_mark_is_announced(tmp_path):
    (tmp_path / "s.toml").write_text(
        study_text(table_study(tmp_path, watermark={"strength": 0.01}), {})
    )
    result = cli("train", tmp_path / "s.toml", "--out", tmp_path / "run")
    assert "WARNING: The mark did not take" in result.stderr


def test_weight_decay_shrinks_the_model_and_spares_the_mark(tmp_path):
    scores = {}
    for decay in (0, 0.1):
        study = table_study(tmp_path, training={"weight_decay": decay, "rounds": 6})
        scores[decay] = silomark.train(study, tmp_path / str(decay)).verdict.score
    assert scores[0.1] > scores[0] + 10


def test_force_keeps_the_old_key_and_others_files(tmp_path):
    study, out = table_study(tmp_path), tmp_path / "run"
    silomark.train(study, out)
    old = key_of(out).read_bytes()
    (out / "mine.txt").write_text("mine")
    with pytest.raises(FileError, match="--force"):
        silomark.train(study, out)
    silomark.train(study, out, force=True)
    assert [path.read_bytes() for path in out.rglob("replaced-*.key")] == [old]
    assert key_of(out).read_bytes() != old
    assert (out / "mine.txt").read_text() == "mine"


def test_refused_study_leaves_no_folder(tmp_path, run):
    with pytest.raises(ModelError, match="needs 1,000"):
        silomark.train(table_study(tmp_path, model={"kind": "linear"}), tmp_path / "run")
    with pytest.raises(OwnerKeyError, match="another owner"):
        silomark.train(table_study(tmp_path), tmp_path / "run", key=key_of(run))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("round_number", [0, 2, 3])
@pytest.mark.parametrize(("mode", "noise"), [("masked", 0), ("plain", 0), ("ckks", 1e-3)])
def test_resumed_run_equals_an_unbroken_one(tmp_path, mode, noise, round_number):
    study = table_study(tmp_path, aggregation={"mode": mode})
    interrupted(study, tmp_path / "broken", round_number)
    resumed = silomark.train(study, tmp_path / "broken", resume=True)
    whole = silomark.train(study, tmp_path / "whole", key=key_of(tmp_path / "broken"))
    assert largest_gap(copy_of(tmp_path / "broken"), copy_of(tmp_path / "whole")) <= noise
    assert [record.round for record in resumed.history] == [0, 1, 2, 3]
    assert resumed.bytes_up == pytest.approx(whole.bytes_up, rel=0.01)
    assert silomark.train(study, tmp_path / "broken", resume=True) == resumed


def test_checkpoint_holds_only_ciphertext_and_detects_damage(tmp_path):
    study = table_study(tmp_path, aggregation={"mode": "ckks"})
    path = tmp_path / "run/coordinator/checkpoint.bin"
    interrupted(study, tmp_path / "run")
    progress, model = load_checkpoint(path)
    assert progress.rounds_done == 2
    assert all(chunk.startswith((b"SMRK\x01Under", b"\x5e\xa1")) for chunk in model)  # SEAL's.
    assert {p.parent.name for p in (tmp_path / "run").rglob("site.key")} == set(SITES)
    whole = path.read_bytes()
    for damaged in (whole[:-50], whole[:5000] + b"??" + whole[5002:], b""):
        path.write_bytes(damaged)
        with pytest.raises(FileError, match="damaged"):
            silomark.train(study, tmp_path / "run", resume=True)


def test_resume_refuses_another_study_or_other_data(tmp_path):
    study = table_study(tmp_path)
    interrupted(study, tmp_path / "run")
    with pytest.raises(FileError, match="has changed"):
        silomark.train(table_study(tmp_path, seed=1), tmp_path / "run", resume=True)
    patients(100, seed=9).to_csv(tmp_path / "east.csv", index=False)
    with pytest.raises(FileError, match="'east', has changed"):
        silomark.train(study, tmp_path / "run", resume=True)


def test_two_runs_cannot_share_a_folder(tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(FileError, match="Another run"):
        silomark.train(table_study(tmp_path), tmp_path)


def test_disk_that_fills_at_any_write_loses_nothing(tmp_path, monkeypatch):
    study = table_study(tmp_path, rows=(20, 20, 20), training={"rounds": 1})
    sync, syncs, fails_at = os.fsync, [], None

    def filling(descriptor):
        syncs.append(descriptor)
        if len(syncs) == fails_at:
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", filling)
    silomark.train(study, tmp_path / "whole")
    key = key_of(tmp_path / "whole")
    for fails_at in range(1, len(syncs), 2):  # Each file is synced, and then its folder.
        out = tmp_path / str(fails_at)
        syncs.clear()
        with pytest.raises(FileError, match="No space left"):
            silomark.train(study, out, key=key)
        silomark.train(study, out, key=key, resume=True)
        assert largest_gap(copy_of(out), copy_of(tmp_path / "whole")) == 0
        assert not list(out.rglob("*partial"))


def test_killed_process_resumes(tmp_path):
    study, out = tmp_path / "s.toml", tmp_path / "run"
    study.write_text(study_text(table_study(tmp_path, training={"rounds": 30}), {}))
    with subprocess.Popen(
        [sys.executable, "-m", "silomark", "train", study, "--out", out]
    ) as process:
        while not (out / "coordinator/checkpoint.bin").exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert not (out / "report.json").exists()
    assert cli_json("train", study, "--out", out, "--resume")["verdict"]["marked"]


def test_dry_run_foretells_the_traffic_and_writes_nothing(tmp_path, run):
    (tmp_path / "s.toml").write_text(study_text(table_study(tmp_path), {}))
    before = sorted(tmp_path.iterdir())
    plan = cli_json("train", tmp_path / "s.toml", "--dry-run")
    report = json.loads((run / "report.json").read_text())
    for name in ("bytes_up", "bytes_down", "parameters"):
        np.testing.assert_allclose(plan[name], report[name], rtol=0.01)
    assert "masked" in " ".join(plan["leaves_each_site"])
    assert sorted(tmp_path.iterdir()) == before
