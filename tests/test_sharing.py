"""The arithmetic under `masked` and `shares`, against Python's own integers."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import silomark
from silomark import keystream
from silomark.aggregation.sharing import shamir
from silomark.aggregation.sharing.fixed import FixedPoint
from silomark.aggregation.sharing.rings import FIELD, PRIME, WORDS
from silomark.errors import RangeError, StudyError
from silomark.models.layout import Layout

EDGES = [0, 1, 4, 5, 2**31 - 3, 2**31, PRIME - 2, PRIME - 1]
elements = st.one_of(st.sampled_from(EDGES), st.integers(0, PRIME - 1))


@pytest.mark.parametrize(("ring", "modulus"), [(WORDS, 2**32), (FIELD, PRIME)])
@pytest.mark.parametrize("sign", [1, -1])
def test_rings_add_as_integers_do(ring, modulus, sign):
    a, b = (grid.ravel() for grid in np.meshgrid(EDGES, EDGES))
    total = a.astype(np.uint32)
    ring.add(total, b.astype(np.uint32), sign)
    assert total.tolist() == ((a + sign * b) % modulus).tolist()
    signed = np.int32([0, -1, 1, -(2**31) + 3, 2**31 - 3])
    assert ring.embed(signed.copy()).tolist() == [int(value) % modulus for value in signed]
    assert ring.signed(ring.embed(signed.copy())).tolist() == signed.tolist()


def test_field_redraws_words_that_would_bias_it():
    class Scripted:
        words = np.uint32([7, PRIME, 2**32 - 1, PRIME + 1, 8, 9]).tobytes()

        def read(self, count):
            taken, self.words = self.words[:count], self.words[count:]
            return taken

    assert FIELD.draw(Scripted(), 3).tolist() == [7, 8, 9]


@given(st.lists(elements, min_size=1, max_size=9), st.randoms())
def test_interpolation_agrees_with_horners_rule(coefficients, random):
    def at(party):
        return sum(c * (party + 1) ** power for power, c in enumerate(coefficients)) % PRIME

    known, wanted = random.sample(range(1000), len(coefficients)), [shamir.SECRET, 0, 17, 999]
    found = shamir.Interpolation(known, wanted)(np.uint32([[at(party)] for party in known]))
    assert found.ravel().tolist() == list(map(at, wanted))


def test_interpolation_is_exact_among_a_thousand_parties():
    largest = np.full((1000, 2), PRIME - 1, np.uint32)
    assert shamir.rebuild(range(1000), largest).tolist() == [PRIME - 1] * 2


def test_any_threshold_of_shares_rebuilds_and_fewer_are_uniform():
    secret = np.zeros(20_000, np.uint32)
    shares = shamir.split(secret, 5, 3)
    for parties in map(list, combinations(range(5), 3)):
        assert not shamir.rebuild(parties, shares[parties]).any()
        guess = shamir.rebuild(parties[:2], shares[parties[:2]])
        assert stats.kstest(guess / PRIME, "uniform").pvalue > 1e-8


@pytest.mark.parametrize("ring", [WORDS, FIELD])
@pytest.mark.parametrize("limit", [1, 16, 1000])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_thousand_sites_at_the_limit_do_not_wrap(ring, limit, sign):
    weights = {"w": np.float32([sign * limit]), "bn.running_mean": np.array([sign * 1e9, -1e-3])}
    fixed = FixedPoint(Layout(Layout.of(weights).tensors, weight_limit=limit))
    totals = list(map(ring.embed, fixed.encode({"w": weights["w"]}, 1.0)))  # The largest marks.
    for _ in range(1000):
        for total, words in zip(totals, fixed.encode(weights, 1e-3), strict=True):
            ring.add(total, ring.embed(words))
    found = fixed.decode(map(ring.signed, totals), 1.0)
    assert found["w"] == pytest.approx(2 * sign * limit, abs=1000 * limit * 1e-9)
    assert found["bn.running_mean"] == pytest.approx([sign * 1e9, -1e-3], abs=1e-6)


def test_stream_reads_on_where_it_stopped():
    stream = keystream.Stream(bytes(32))
    assert stream.read(5) + stream.read(2 << 20) == keystream.stream(bytes(32), 5 + (2 << 20))


@pytest.mark.parametrize("mode", ["masked", "shares", "ckks", "plain"])
def test_secure_sum_and_mean(mode):
    values = {"a": [1e30, 1e-20], "b": [1.0, 2e-20], "c": [-1e30, 0]}
    assert silomark.secure_sum(values, mode=mode) == pytest.approx([1, 3e-20], rel=1e-15, abs=0)
    rows = {"a": [[1, np.nan]], "b": [[2, 5], [3, 7]], "c": np.empty((0, 2))}
    assert silomark.secure_mean(rows, mode=mode).tolist() == [2, 6]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"a": 1, "b": 2}, "min_sites"),
        ({"a": 1, "b": 2, "c": np.nan}, "Site 'c'.*NaN"),
        ({"a": 1, "b": 2, "c": [3, 4]}, "same shape"),
    ],
)
def test_secure_sum_refuses(values, cause):
    with pytest.raises(silomark.SilomarkError, match=cause):
        silomark.secure_sum(values)


@given(st.integers(3, 8), st.lists(st.tuples(*[st.floats(-1e6, 1e6)] * 3), min_size=1, max_size=4))
def test_products_of_shared_values(parties, rows):
    a, b, c = np.array(rows).T
    committee = silomark.Committee(parties)
    x, y, z = map(committee.share, (a, b, c))
    found = (x * y * z - a * x + (2 - y) + (x * x).sum()).reveal()
    np.testing.assert_allclose(found, a * b * c - a * a + 2 - b + a @ a, rtol=1e-9, atol=1e-2)


def test_a_products_shares_have_the_committees_degree_and_hide_it():
    committee = silomark.Committee(5)
    x = committee.share(np.ones(300))
    product = (x * x).shares
    third_differences = np.diff(product, 3, axis=0) % (2**1279 - 1)
    assert not third_differences.any()
    assert stats.kstest((product[0] / 2**1279).astype(float), "uniform").pvalue > 1e-8


def test_committee_refuses_what_it_cannot_do_exactly():
    with pytest.raises(StudyError, match="threshold"):
        silomark.Committee(4, threshold=3)
    x = silomark.Committee(3).share(2)
    ninth = x * x * x * x * x * x * x * x * x
    assert ninth.reveal() == 512
    with pytest.raises(RangeError, match="too many factors"):
        ninth * x
