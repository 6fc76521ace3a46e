import hashlib

import numpy as np
import pytest
from helpers import projection_key, random_weights
from pydantic import SecretStr
from scipy import stats

import silomark
from silomark.errors import ModelError
from silomark.watermark.chance import log10_binomial_tail, log10_normal_tail
from silomark.watermark.finished import mark_clear
from silomark.watermark.verdict import judge

START = random_weights(width=32)
SPIKY = {name: array**9 * 1e9 for name, array in START.items()}
INNOCENT = {
    "the start": START,
    "heavy tails": SPIKY,
    "constant": {name: np.ones_like(array) for name, array in START.items()},
    "zero": {name: np.zeros_like(array) for name, array in START.items()},
    "not numbers": {name: np.where(array > 0, np.nan, -np.inf) for name, array in START.items()},
}


def keys(like, count):
    for number in range(count):
        secret = hashlib.sha256(str(number).encode()).hexdigest()
        yield like.model_copy(update={"seeds": like.seeds | {"mark": SecretStr(secret)}})


@pytest.mark.parametrize("z", [-3, 0, 1, 6, 29.9, 30, 130])
def test_normal_tail_is_scipys(z):
    assert log10_normal_tail(z) == pytest.approx(stats.norm.logsf(z) / np.log(10), abs=1e-3)


@pytest.mark.parametrize(("agreeing", "bits"), [(16, 16), (0, 16), (128, 256), (251, 256)])
def test_binomial_tail_is_scipys(agreeing, bits):
    expected = stats.binom.sf(agreeing - 1, bits, 0.5)
    assert 10 ** log10_binomial_tail(agreeing, bits) == pytest.approx(expected)


@pytest.mark.parametrize("name", INNOCENT)
@pytest.mark.parametrize("like", [silomark.create_key(START, owner="T"), projection_key(START)])
def test_innocent_p_values_are_no_smaller_than_uniform(name, like):
    verdicts = [judge(INNOCENT[name], key) for key in keys(like, 400)]
    assert not any(verdict.marked for verdict in verdicts)
    p_values = [verdict.p_value for verdict in verdicts]
    assert stats.kstest(p_values, "uniform", alternative="greater").pvalue > 0.001
    assert np.mean([verdict.wdr for verdict in verdicts]) == pytest.approx(0.5, abs=0.02)


def test_mark_survives_scaling_a_nan_and_a_new_head():
    weights = random_weights(width=512)
    key = silomark.create_key(weights, owner="Test")
    marked = {name: 3 * array for name, array in mark_clear(weights, key, 1).items()}
    marked["a.weight"][0, 0] = np.nan
    marked["b.weight"] = np.ones((2, 512))
    verdict = judge(marked, key)
    assert verdict.marked
    assert verdict.skipped == ("b.weight",)


@pytest.mark.parametrize("kept", [(), ("b.weight",)])
def test_a_model_that_hardly_matches_is_not_called_innocent(kept):
    key = silomark.create_key(START, owner="Test")
    with pytest.raises(ModelError, match="Cannot tell"):
        judge({name: START[name] for name in kept}, key)
