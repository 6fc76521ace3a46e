import pickle

import numpy as np
import pytest
from helpers import largest_gap, random_weights
from hypothesis import given
from hypothesis import strategies as st
from tenseal import sealapi

from silomark import SiteKey, decrypt, encrypt
from silomark.aggregation.ckks import scheme, secret
from silomark.aggregation.exact import Integers
from silomark.aggregation.modes import coordinator_side
from silomark.aggregation.plain import PlainSite
from silomark.errors import ProtocolError, RangeError
from silomark.models.layout import Layout
from silomark.models.weights import read_model


@pytest.fixture(scope="module", params=["ckks", "plain"])
def mode(request, site_key):
    return coordinator_side(request.param), site_key if request.param == "ckks" else PlainSite()


def summed(mode, layout, uploads):
    total = mode[0].new_sum(layout)
    for upload in uploads:
        total.include(upload)
    return total.export()


def test_parameters_meet_the_128_bit_standard():
    # Albrecht et al. 2018, Homomorphic Encryption Standard: 218 bits at degree 8192.
    assert scheme.DEGREE == 8192
    assert sum(scheme.PRIME_BITS) <= 218
    qualifiers = scheme.scheme().context.key_context_data().qualifiers()
    assert qualifiers.sec_level == sealapi.SEC_LEVEL_TYPE.TC128


@given(
    sizes=st.lists(st.sampled_from([1, 2, 4096, 8191, 8193]), min_size=1, max_size=3),
    rows=st.lists(st.sampled_from([3, 50, 400_000]), min_size=1, max_size=4),
)
def test_sum_is_the_weighted_average(mode, sizes, rows):
    random = np.random.default_rng(0)
    models = [{f"t{n}": random.normal(size=size) for n, size in enumerate(sizes)} for _ in rows]
    layout = Layout.of(models[0])
    uploads = [mode[1].seal(m, layout, n / sum(rows)) for m, n in zip(models, rows, strict=True)]
    found = mode[1].open(summed(mode, layout, uploads), layout)
    expected = {n: np.average([m[n] for m in models], axis=0, weights=rows) for n in found}
    assert largest_gap(found, expected) < 5e-6


@pytest.mark.parametrize("sign", [1, -1])
def test_values_at_the_limit_survive(site_key, sign):
    weights = {"w": np.full(20_000, sign * 1000.0), "bn.running_mean": np.full(9000, sign * 1e9)}
    layout = Layout.of(weights)
    found = site_key.open(site_key.seal(weights, layout), layout)
    assert largest_gap(found, weights) < 1e-5


def test_batchnorm_buffers_keep_type_and_value(site_key):
    weights = {
        "bn.running_var": np.float32([0] * 50 + [5e4]),
        "bn.num_batches_tracked": np.array(123_456_789),
    }
    layout = Layout.of(weights)
    found = site_key.open(site_key.seal(weights, layout), layout)
    assert found["bn.num_batches_tracked"] == 123_456_789
    assert found["bn.num_batches_tracked"].dtype == np.int64
    assert found["bn.running_var"].min() >= 0
    assert found["bn.running_var"][-1] == 5e4


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e6, -1001])
def test_bad_values_are_refused_before_anything_is_sealed(mode, value):
    weights = random_weights()
    weights["b.weight"][3, 4] = value
    with pytest.raises(RangeError, match=r"'b\.weight'"):
        mode[1].seal(weights, Layout.of(weights), share=1e-9)


def test_decryption_adds_fresh_noise_far_above_the_ciphertexts_own(site_key, monkeypatch):
    weights = {"w": np.zeros(30_000)}
    layout = Layout.of(weights)
    uploads = [site_key.seal(weights, layout) for _ in range(10)]
    chunks = list(summed((coordinator_side("ckks"),), layout, uploads))
    first, second = (site_key.open(iter(chunks), layout)["w"] for _ in range(2))
    monkeypatch.setattr(secret, "DECRYPTION_NOISE", 0)
    own = site_key.open(iter(chunks), layout)["w"]
    assert (first - own).std() > 50 * own.std() > 0
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.05


def test_another_key_reads_nothing(site_key):
    weights = random_weights()
    layout = Layout.of(weights)
    with pytest.raises(ProtocolError, match="not the key"):
        SiteKey.generate().open(site_key.seal(weights, layout), layout)


def test_equal_models_give_different_ciphertexts_of_seven_bytes_a_value(site_key):
    weights = {"w": np.zeros(10 * 8192)}
    first, second = (list(site_key.seal(weights, Layout.of(weights))) for _ in range(2))
    assert len({*first, *second}) == 20
    assert sum(map(len, first)) < 7 * 10 * 8192


def test_key_survives_saving_and_the_trip_to_a_worker(site_key):
    weights = random_weights()
    layout = Layout.of(weights)
    for copy in (SiteKey.from_bytes(site_key.to_bytes()), pickle.loads(pickle.dumps(site_key))):
        found = copy.open(site_key.seal(weights, layout), layout)
        assert largest_gap(found, weights) < 1e-5


def test_systems_without_memory_files(site_key, monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    weights = random_weights()
    assert largest_gap(read_model(decrypt(encrypt(weights, site_key), site_key))[0], weights) < 1e-5


def test_coordinator_does_not_take_the_secret_as_evaluation_keys(site_key):
    with pytest.raises(ProtocolError):
        coordinator_side("ckks").accept_evaluation_keys(site_key.to_bytes().split(b"\n", 1)[1])


@pytest.mark.parametrize("damage", [lambda c: c[:-1], lambda c: [c[0][:99], *c[1:]], lambda c: []])
def test_damaged_uploads_are_refused(mode, damage):
    weights = random_weights()
    layout = Layout.of(weights)
    with pytest.raises(ProtocolError):
        summed(mode, layout, [iter(damage(list(mode[1].seal(weights, layout))))])


@given(st.lists(st.lists(st.integers(-(2**200), 2**200), min_size=3, max_size=3), min_size=1))
def test_integer_sums_are_exact(mode, sites):
    shape = Integers(4, 201)
    uploads = [mode[1].seal(*shape.part([*values, 0])) for values in sites]
    expected = [*map(sum, zip(*sites, strict=True)), 0]
    assert shape.open(mode[1], summed(mode, shape.layout, uploads)) == expected


def test_an_integer_too_large_is_refused():
    with pytest.raises(RangeError):
        Integers(1, 40).part([2**40])
