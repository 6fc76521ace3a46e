"""Files that users stored must open in every later release. Never regenerate these fixtures."""

import hmac
import json
import math
import shutil

import numpy as np
import pandas as pd
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from fuzzing import Targets
from helpers import ROOT
from safetensors.numpy import load_file
from scipy import stats

import silomark
from silomark.watermark.additive import AdditiveMark
from silomark.watermark.views import Views

V1 = ROOT / "tests/fixtures/v1"


@pytest.mark.parametrize(("method", "score"), [("additive", 41.363), ("projection", 8)])
def test_version_1_key_verifies_its_model(method, score):
    key = silomark.load_key(V1 / f"{method}.key")
    assert key.commitment_text() == (V1 / f"{method}.commitment.txt").read_text()
    verdict = silomark.verify(V1 / f"{method}.safetensors", key)
    assert (verdict.marked, verdict.wdr, verdict.owner) == (True, 1, "Fixture consortium")
    assert verdict.score == pytest.approx(score, abs=1e-3)


def test_version_1_key_traces_under_its_passphrase_and_a_judges_key_verifies():
    options = {"passphrase": "a fixture's passphrase"}
    for model, recipient in (("additive", "north"), ("customer", "Buyer")):
        (found,) = silomark.trace(
            V1 / f"{model}.safetensors", V1 / "protected.key", **options
        ).accused
        assert found.recipient == recipient
    assert silomark.verify(V1 / "customer.safetensors", V1 / "judge.key").marked


def test_version_1_model_predicts():
    rows = {"age": [35, 80], "pressure": [110, None], "cost": 900, "smoker": ["never", "current"]}
    found = silomark.predict(V1 / "additive.safetensors", pd.DataFrame(rows))
    assert found.predictions == ["well", "ill"]
    np.testing.assert_allclose(found.probabilities[:, 0], [0.0059192, 0.8626969], atol=1e-5)


def test_version_1_study_opens():
    study = silomark.load_study(V1 / "study.toml")
    assert study.data.features["smoker"] == ("current", "former", "never")


@pytest.mark.parametrize("key", sorted(V1.glob("schemes/*.key")), ids=lambda path: path.stem)
def test_version_1_keys_of_the_published_schemes_read_as_they_did(key):
    wdr, marked = json.loads((V1 / "schemes/verdicts.json").read_text())[key.stem]
    verdict = silomark.verify(V1 / "schemes/marked.safetensors", key)
    assert (verdict.wdr, verdict.marked) == (pytest.approx(wdr, abs=0.015), marked)


def test_version_1_checkpoint_site_keys_and_ledgers_carry_on(tmp_path):
    folder = shutil.copytree(V1 / "stopped", tmp_path / "stopped")
    assert 3 < silomark.ledger(folder / "north.csv").epsilon < 4.5
    rounds = []
    silomark.train(
        folder / "study.toml", folder / "run", resume=True, on_round=lambda n, _: rounds.append(n)
    )
    assert rounds == [1, 2] and 4.9 < silomark.ledger(folder / "north.csv").epsilon <= 5


@pytest.mark.parametrize("path", sorted(ROOT.glob("tests/fixtures/fuzzed/*")), ids=lambda p: p.name)
def test_what_once_broke_a_parser_is_a_clear_error(tmp_path, path):
    with pytest.raises(silomark.SilomarkError):
        getattr(Targets(tmp_path), path.name.partition("-")[0])(path.read_bytes())


# What follows is docs/formats.md again, written without silomark's code.


def derive(seed, *purposes):
    for purpose in purposes:
        extracted = hmac.digest(bytes(32), seed, "sha256")
        seed = hmac.digest(extracted, f"silomark/1/{purpose}\x01".encode(), "sha256")
    return seed


def stream(seed, count, dtype):
    encryptor = Cipher(algorithms.AES(seed), modes.CTR(bytes(16))).encryptor()
    return np.frombuffer(encryptor.update(bytes(count * np.dtype(dtype).itemsize)), dtype)


def normals(seed, count):
    return stats.norm.ppf((stream(seed, count, "<u2") + 0.5) / 65536)


def opened(method):
    key, model = (
        json.loads((V1 / f"{method}.key").read_text()),
        load_file(V1 / f"{method}.safetensors"),
    )
    w = np.concatenate([model[c["name"]].ravel() / c["scale"] for c in key["carriers"]])
    seed = bytes.fromhex(key["seeds"]["mark"])
    bits = key["projection"]["bits"] if key["projection"] else 256
    return key, w, seed, np.where(stream(derive(seed, "bits"), bits, "u1") & 1, 1, -1)


def test_the_written_format_is_enough_to_verify_an_additive_mark():
    _, w, seed, bits = opened("additive")
    pattern = normals(derive(seed, "pattern"), len(w)) * np.resize(bits, len(w))
    assert w @ pattern / math.hypot(*w) > 35
    key = silomark.load_key(V1 / "additive.key")
    raw = Views.raw(key.carriers, load_file(V1 / "additive.safetensors"))
    mark = AdditiveMark(key)
    assert mark.pattern.correlate(raw).scores(mark.bits)[0] == pytest.approx(
        w @ pattern / math.hypot(*w), rel=1e-5
    )


def test_the_written_format_is_enough_to_trace():
    key, w, _, _ = opened("additive")
    seed = bytes.fromhex(key["seeds"]["fingerprint"])
    for site in ("north", "east", "south"):
        for half in ("round/12", "accumulating"):
            pattern = normals(derive(seed, f"recipient/{site}", half, "pattern"), len(w))
            assert (w @ pattern / math.hypot(*w) > 6) == (site == "north")


def test_the_written_format_is_enough_to_verify_a_projection_mark():
    key, _, seed, bits = opened("projection")
    w = load_file(V1 / "projection.safetensors")[key["projection"]["tensor"]].ravel()
    count = key["projection"]["positions"]
    ranks = stream(derive(seed, "positions"), len(w), "<u8")
    positions = sorted(sorted(range(len(w)), key=ranks.__getitem__)[:count])
    matrix = normals(derive(seed, "matrix"), count * len(bits)).reshape(count, -1)
    assert (np.sign(w[positions] @ matrix) == bits).all()
