import hashlib
import json
import random

import numpy as np
import pytest
from helpers import random_weights

import silomark
from silomark import OwnerKey
from silomark.errors import FileError, ModelError, OwnerKeyError


@pytest.fixture
def key():
    return silomark.create_key(random_weights(), owner="Hôpital\nNord")


def test_key_file_is_private_and_never_replaced(key, tmp_path):
    key.save(tmp_path / "k")
    assert (tmp_path / "k").stat().st_mode & 0o777 == 0o600
    with pytest.raises(FileError, match="exists"):
        silomark.create_key(random_weights(), owner="Other").save(tmp_path / "k")
    assert OwnerKey.load(tmp_path / "k") == key
    assert [path.name for path in tmp_path.iterdir()] == ["k"]


def test_secret_and_seeds_stay_out_of_sight(key):
    secrets = {key.secret.get_secret_value()} | {
        key.seed(purpose).hex() for purpose in ("mark", "fingerprint", "pilot")
    }
    assert len(secrets) == 4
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
        ({"secret": "ab" * 32}, "edited or damaged"),
        ({"secret": "xyz"}, "edited or damaged"),
        ({"carriers": [{"name": "a", "shape": [9, 9], "scale": 1.0}]}, "edited or damaged"),
        ({"version": 2}, "newer"),
        ({"format": "other"}, "not a whole"),
    ],
)
def test_edited_key_is_refused(key, tmp_path, change, message):
    key.save(tmp_path / "k")
    (tmp_path / "k").write_text(json.dumps(json.loads((tmp_path / "k").read_text()) | change))
    with pytest.raises(OwnerKeyError, match=message):
        OwnerKey.load(tmp_path / "k")


@pytest.mark.parametrize("content", [b"", b"\xff\x00", b"[" * 100_000, b"[]", b'{"format": "sil'])
def test_other_files_are_not_keys(tmp_path, content):
    (tmp_path / "k").write_bytes(content)
    with pytest.raises(OwnerKeyError, match="not a whole"):
        OwnerKey.load(tmp_path / "k")


def test_small_model_is_refused_with_the_choices():
    with pytest.raises(ModelError, match=r"999 weights.*hidden.*enabled = false"):
        silomark.create_key({"w": np.full((1, 999), 0.1)}, owner="Test")


def test_tensor_that_starts_at_zero_gets_a_usable_scale():
    key = silomark.create_key({"w": np.zeros((50, 300))}, owner="Test")
    assert key.carriers[0].scale == pytest.approx(1 / 30)
