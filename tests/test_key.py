import hashlib
import json
import random

import numpy as np
import pytest
from helpers import cli_json, copy_of, key_of, random_weights

import silomark
from silomark.errors import FileError, ModelError, OwnerKeyError


@pytest.fixture
def key():
    return silomark.create_key(random_weights(), owner="Hôpital\nNord")


def test_key_file_is_private_and_never_replaced(key, tmp_path):
    silomark.save_key(key, tmp_path / "k")
    assert (tmp_path / "k").stat().st_mode & 0o777 == 0o600
    with pytest.raises(FileError, match="exists"):
        silomark.save_key(silomark.create_key(random_weights(), owner="Other"), tmp_path / "k")
    assert silomark.load_key(tmp_path / "k") == key
    assert [path.name for path in tmp_path.iterdir()] == ["k"]


def test_secret_and_seeds_stay_out_of_sight(key):
    secrets = {key.seed(purpose).hex() for purpose in ("mark", "fingerprint", "pilot")}
    assert len(secrets) == 3
    shown = f"{key!r} {key} {key.model_dump_json()} {key.commitment_text()}"
    assert not any(secret in shown for secret in secrets)


def test_keys_ignore_every_seed(monkeypatch):
    monkeypatch.undo()
    found = set()
    for _ in range(3):
        random.seed(0)
        np.random.seed(0)
        found.add(silomark.create_key(random_weights(), owner="Test").commitment)
    assert len(found) == 3


def test_commitment_can_be_checked_with_sha256sum(key):
    *lines, last = key.commitment_text().splitlines(keepends=True)
    assert last == f"commitment: {hashlib.sha256(''.join(lines).encode()).hexdigest()}\n"
    assert f"mark seed: {hashlib.sha256(key.seed('mark')).hexdigest()}\n" in lines


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"owner": "Thief"}, "edited or damaged"),
        ({"seeds": {"mark": "ab" * 32}}, "edited or damaged"),
        ({"recipients": [{"name": "Framed"}]}, "edited or damaged"),
        ({"carriers": [{"name": "a", "shape": [9, 9], "scale": 1.0}]}, "edited or damaged"),
        ({"version": 2}, "newer"),
        ({"format": "other"}, "not a whole"),
    ],
)
def test_edited_key_is_refused(key, tmp_path, change, message):
    silomark.save_key(key, tmp_path / "k")
    (tmp_path / "k").write_text(json.dumps(json.loads((tmp_path / "k").read_text()) | change))
    with pytest.raises(OwnerKeyError, match=message):
        silomark.load_key(tmp_path / "k")


@pytest.mark.parametrize("content", [b"", b"\xff\x00", b"[" * 100_000, b"[]", b'{"format": "sil'])
def test_other_files_are_not_keys(tmp_path, content):
    (tmp_path / "k").write_bytes(content)
    with pytest.raises(OwnerKeyError, match="not a whole"):
        silomark.load_key(tmp_path / "k")


def test_small_model_is_refused_with_the_choices():
    with pytest.raises(ModelError, match=r"999 weights.*hidden.*enabled = false"):
        silomark.create_key({"w": np.full((1, 999), 0.1)}, owner="Test")


def test_tensor_that_starts_at_zero_gets_a_usable_scale():
    key = silomark.create_key({"w": np.zeros((50, 300))}, owner="Test")
    assert key.carriers[0].scale == pytest.approx(1 / 30)


def test_passphrase_guards_the_key_through_updates(tmp_path, monkeypatch):
    key, weights = tmp_path / "k", random_weights()
    silomark.mark(weights, key, tmp_path / "a", owner="Us", recipient="First")
    seed = silomark.load_key(key).seed("mark").hex()
    monkeypatch.setenv("SILOMARK_NEW_PASSPHRASE", "correct horsé")
    assert cli_json("key", "protect", key)["protected"]
    assert (
        "SILOMARK_PASSPHRASE" in cli_json("verify", tmp_path / "a", "--key", key, code=2)["error"]
    )
    with pytest.raises(OwnerKeyError, match="passphrase is wrong"):
        silomark.load_key(key, "wrong")
    monkeypatch.setenv("SILOMARK_PASSPHRASE", "correct horse\u0301")
    silomark.mark(weights, key, tmp_path / "b", recipient="Second")
    assert key.stat().st_mode & 0o777 == 0o600
    assert not any(word in key.read_text() for word in (seed, "Second", "Us"))
    found = cli_json("key", "inspect", key)
    assert (found["recipients"], found["protected"]) == (["First", "Second"], True)
    assert seed not in json.dumps(found)
    cli_json("key", "protect", key, "--remove")
    assert seed in key.read_text()


def test_judges_key_verifies_against_the_commitment_and_cannot_trace(run, tmp_path):
    judge, owner = tmp_path / "judge.key", silomark.load_key(key_of(run))
    cli_json("key", "export", key_of(run), "--out", judge)
    for hidden in (owner.seed("fingerprint").hex(), owner.seed("pilot").hex(), "north"):
        assert hidden not in judge.read_text()
    words = copy_of(run), "--key", judge
    assert cli_json("verify", *words, "--commitment", run / "commitment.txt")["marked"]
    assert "judge's key" in cli_json("trace", *words, code=2)["error"]
    assert "judge's key" in cli_json("mark", *words, "--out", tmp_path / "m", code=2)["error"]
    (tmp_path / "other.txt").write_text("commitment: 00")
    refused = cli_json("verify", *words, "--commitment", tmp_path / "other.txt", code=2)
    assert "does not match" in refused["error"]
    assert cli_json("key", "export", judge, "--out", judge, "--force", code=2)
