"""Files that users stored must open in every later release. Never regenerate these fixtures."""

import hmac
import json
import math

import numpy as np
import pandas as pd
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from helpers import ROOT
from safetensors.numpy import load_file
from scipy import stats

import silomark

V1 = ROOT / "tests/fixtures/v1"


@pytest.mark.parametrize(("method", "score"), [("additive", 42.0423264), ("projection", 8)])
def test_version_1_key_verifies_its_model(method, score):
    key = silomark.OwnerKey.load(V1 / f"{method}.key")
    assert key.commitment_text() == (V1 / f"{method}.commitment.txt").read_text()
    verdict = silomark.verify(V1 / f"{method}.safetensors", key)
    assert (verdict.marked, verdict.wdr, verdict.owner) == (True, 1, "Fixture consortium")
    assert verdict.score == pytest.approx(score)


def test_version_1_model_predicts():
    rows = {"age": [35, 80], "pressure": [110, None], "cost": 900, "smoker": ["never", "current"]}
    found = silomark.predict(V1 / "additive.safetensors", pd.DataFrame(rows))
    assert found.predictions == ["well", "ill"]
    np.testing.assert_allclose(found.probabilities[:, 0], [0.0047171, 0.8503631], atol=1e-5)


def test_version_1_study_opens():
    study = silomark.load_study(V1 / "study.toml")
    assert study.data.features["smoker"] == ("current", "former", "never")


# What follows is docs/formats.md again, with none of silomark's code.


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
    seed = derive(bytes.fromhex(key["secret"]), "mark")
    bits = key["projection"]["bits"] if key["projection"] else 256
    return key, w, seed, np.where(stream(derive(seed, "bits"), bits, "u1") & 1, 1, -1)


def test_the_written_format_is_enough_to_verify_an_additive_mark():
    _, w, seed, bits = opened("additive")
    pattern = normals(derive(seed, "pattern"), len(w)) * np.resize(bits, len(w))
    assert w @ pattern / math.hypot(*w) == pytest.approx(42.0423264)


def test_the_written_format_is_enough_to_verify_a_projection_mark():
    key, w, seed, bits = opened("projection")
    count = key["projection"]["positions"]
    ranks = stream(derive(seed, "positions"), len(w), "<u8")
    positions = sorted(sorted(range(len(w)), key=ranks.__getitem__)[:count])
    matrix = normals(derive(seed, "matrix"), count * len(bits)).reshape(count, -1)
    assert (np.sign(w[positions] @ matrix) == bits).all()
