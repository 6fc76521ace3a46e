import numpy as np
import pytest
import torch
from helpers import largest_gap, projection_key, random_weights
from hypothesis import given
from hypothesis import strategies as st

from silomark.aggregation.ckks import secret
from silomark.aggregation.ckks.summing import CkksCoordinator
from silomark.models.layout import Layout
from silomark.study.settings import ProjectionSettings
from silomark.watermark.projection import ProjectionMark, ProjectionMarker
from silomark.watermark.target import ClearModel
from silomark.watermark.verdict import judge

WEIGHTS = random_weights()
KEY = projection_key(WEIGHTS)
NAME = KEY.projection.tensor


def descend_by_autograd(mark, hinge, steps, rate, l2):
    """Equations 8 and 9 of Lansari et al. 2024, as they are written."""
    tensor = torch.tensor(WEIGHTS[NAME].astype(np.float64) / mark.unit, requires_grad=True)
    for _ in range(steps):
        w = tensor.flatten()[mark.positions]
        margins = 1 - torch.tensor(mark.bits) * (w @ torch.tensor(mark.matrix))
        loss = hinge(margins).sum() + l2 / 2 * (w**2).sum()
        tensor = tensor - rate * torch.autograd.grad(loss, tensor)[0]
    return tensor.detach().numpy() * mark.unit


@given(steps=st.integers(0, 30), rate=st.floats(0.01, 5), l2=st.sampled_from([0, 1e-4, 1e-2]))
def test_folded_map_is_gradient_descent_on_the_papers_loss(steps, rate, l2):
    mark = ProjectionMark(KEY)
    expected = descend_by_autograd(mark, lambda x: 0.09 * x**2 + 0.5 * x + 0.47, steps, rate, l2)
    np.testing.assert_allclose(mark.folded(steps, rate, l2)(WEIGHTS[NAME]), expected, atol=1e-12)


def test_relu_steps_are_gradient_descent_on_the_exact_hinge():
    model = ClearModel({NAME: WEIGHTS[NAME].astype(np.float64)})
    settings = ProjectionSettings(loss="relu", steps=4, learning_rate=0.4, l2=0.01)
    ProjectionMarker(KEY, settings, strength=1).remark(model)
    expected = descend_by_autograd(ProjectionMark(KEY), torch.relu, 4, 0.4, 0.01)
    np.testing.assert_allclose(model.weights[NAME], expected, atol=1e-12)


@pytest.mark.parametrize("loss", ["polynomial", "relu"])
def test_pre_embedding_sets_every_bit_and_touches_only_secret_positions(loss):
    settings = ProjectionSettings(loss=loss, learning_rate=0.05)
    marked = ProjectionMarker(KEY, settings, strength=1).pre_embed(WEIGHTS)
    assert judge(marked, KEY).wdr == 1
    changed = np.flatnonzero(marked[NAME] != WEIGHTS[NAME])
    assert set(changed) == set(ProjectionMark(KEY).positions)


@pytest.mark.parametrize(("bits", "steps"), [(16, 2), (100, 500), (32, 0)])
def test_ciphertext_gives_what_plaintext_does(site_key, monkeypatch, bits, steps):
    key = projection_key(WEIGHTS, bits)
    marker = ProjectionMarker(key, ProjectionSettings(steps=steps), strength=1)
    layout, side = Layout.of(WEIGHTS).projecting(marker.tensor), CkksCoordinator()
    side.accept_evaluation_keys(site_key.evaluation_keys(side.rotations(bits)))
    total = side.new_sum(layout)
    total.include(site_key.seal(WEIGHTS, layout))
    clear = ClearModel({name: array.astype(np.float64) for name, array in WEIGHTS.items()})
    for model in (total, clear):
        marker.remark(model)
    added = secret.DECRYPTION_NOISE
    monkeypatch.setattr(secret, "DECRYPTION_NOISE", 0)
    found = site_key.open(total.export(), layout)
    assert largest_gap(found, clear.weights) < 1e-6
    assert (found[marker.tensor] - clear.weights[marker.tensor]).std() < added / 20
