import hmac

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from silomark import keystream


def test_stream_is_aes_256_counting_from_zero():
    # The GCM specification's test cases 13 and 14: the zero key on blocks 0, 1 and 2.
    assert keystream.stream(bytes(32), 48).hex() == (
        "dc95c078a2408989ad48a21492842087"
        "530f8afbc74536b9a963b4f1c4cb738b"
        "cea7403d4d606b6e074ec5d3baf39d18"
    )


def test_derive_is_rfc_5869():
    seed = bytes(range(32))
    extracted = hmac.digest(bytes(32), seed, "sha256")
    assert keystream.derive(seed, "mark") == hmac.digest(
        extracted, b"silomark/1/mark\x01", "sha256"
    )


def test_normals_are_scipys_quantiles():
    levels = np.frombuffer(keystream.stream(bytes(32), 400_000), "<u2")
    expected = stats.norm.ppf((levels + 0.5) / 65536)
    np.testing.assert_allclose(keystream.normals(bytes(32), 200_000), expected, rtol=1e-7)


@given(st.integers(0, 300), st.integers(0, 300))
def test_any_part_of_a_stream_can_be_made_alone(start, count):
    whole = keystream.normals(bytes(32), 600)
    stream = keystream.Stream(bytes(32))
    stream.read(7)
    assert (stream.normals(count, start) == whole[start : start + count]).all()
