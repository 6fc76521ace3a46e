"""Noise, accounting and clipping, against published values and slow references."""

import numpy as np
import pytest
import torch
from canaries import EPSILON, audits, lower_bound, shrunk_noise
from helpers import cli, cli_json, random_weights
from scipy import special, stats
from torch import nn
from torch.nn import functional

import silomark
from silomark.models.weights import read_model, write_model
from silomark.privacy import noise
from silomark.privacy.clipping import Clipper
from silomark.privacy.mechanisms import gaussian_multiplier
from silomark.privacy.sgd import with_noise


@pytest.mark.parametrize(
    ("multiplier", "rate", "steps", "delta", "rdp", "prv"),
    [  # From the tests of TensorFlow Privacy and of Opacus.
        (1.3, 0.0025, 6000, 1e-5, 0.7242, 0.650),
        (1.0, 0.001, 30000, 1e-7, 1.4155, 1.108),
        (1.5, 0.04, 2250, 1e-5, 7.3291, 6.779),
    ],
)
def test_the_accountant_gives_published_values(multiplier, rate, steps, delta, rdp, prv):
    plan = "budget", "--sample-rate", rate, "--steps", steps, "--delta", delta
    found = cli_json(*plan, "--noise-multiplier", multiplier)
    assert found["rdp_epsilon"] == pytest.approx(rdp, abs=2e-3)
    assert found["epsilon"] == pytest.approx(prv, abs=2e-3)


def test_budget_runs_backwards_and_draws(tmp_path):
    plan, plot = ("budget", "--sample-rate", 0.04, "--steps", 200), tmp_path / "curve.png"
    found = cli_json(*plan, "--epsilon", 2, "--plot", plot)
    assert 1.98 < found["epsilon"] <= 2
    assert plot.read_bytes().startswith(b"\x89PNG")
    for wrong in ([], ["--epsilon", 0], ["--noise-multiplier", 1, "--delta", 2]):
        assert "Unexpected" not in cli_json(*plan, *wrong, code=2)["error"]


def test_gaussian_noise_is_the_least_that_serves():
    for epsilon in (0.1, 1, 8):
        sigma, grid = gaussian_multiplier(epsilon, 1e-5), np.linspace(-400, 400, 2_000_001)
        gap = stats.norm.pdf(grid, 1, sigma) - np.exp(epsilon) * stats.norm.pdf(grid, 0, sigma)
        assert np.trapezoid(gap.clip(0), grid) == pytest.approx(1e-5, rel=1e-3)


@pytest.mark.parametrize("count", [3000, noise.EXACT_UP_TO + 1])
def test_noise_has_its_distribution(count):
    drawn = silomark.laplace(np.ones(count), sensitivity=2, epsilon=0.5)
    assert stats.kstest(drawn, "laplace", (1, 4)).pvalue > 1e-6
    drawn = silomark.gaussian(np.ones(count), sensitivity=2, epsilon=1, delta=1e-5)
    assert stats.kstest(drawn, "norm", (1, 2 * 3.7306)).pvalue > 1e-6
    assert stats.kstest(with_noise([torch.ones(count)], 3)[0], "norm", (1, 3)).pvalue > 1e-6


def test_the_exponential_mechanism_has_its_distribution():
    scores = np.array([0.0, 1.0, 3.0])
    picks = [silomark.exponential(scores, sensitivity=1, epsilon=1) for _ in range(1000)]
    assert stats.chisquare(np.bincount(picks), 1000 * special.softmax(scores / 2)).pvalue > 1e-6


class _Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(36, 36)

    def forward(self, x):
        return self.layer(self.layer(x.flatten(1)).relu())


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(36, 9), nn.ReLU(), nn.Linear(9, 3)),
        lambda: nn.Sequential(nn.Conv2d(1, 4, 3), nn.GroupNorm(2, 4), nn.Flatten()),
        _Tied,
    ],
)
def test_clipping_matches_autograd_row_by_row(build):
    model, x, y, weights = build(), torch.randn(7, 1, 6, 6), torch.arange(7) % 3, torch.rand(7)

    def losses(outputs, labels):
        return functional.cross_entropy(outputs, labels, reduction="none")

    expected = 0
    for row, label, weight in zip(x, y, weights, strict=True):
        parts = torch.autograd.grad(losses(model(row[None]), label[None]), [*model.parameters()])
        flat = nn.utils.parameters_to_vector(parts)
        expected = expected + weight * flat * min(1, 2.5 / flat.norm())
    found = nn.utils.parameters_to_vector(Clipper(model, losses, 2.5).total(x, y, weights))
    assert torch.allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("name", list(audits()))
def test_an_audit_stays_under_epsilon_and_catches_shrunk_noise(name):
    release = audits()[name]
    assert lower_bound(release, 90) < EPSILON
    with shrunk_noise():
        assert lower_bound(release, 90) > EPSILON


def test_privatize_clips_and_adds_the_noise_that_it_states(tmp_path):
    source, out = tmp_path / "model.safetensors", tmp_path / "out.safetensors"
    write_model(source, random_weights(width=200), {"patient": "secret"})
    options = "privatize", source, "--out", out, "--clip", 2
    found = cli_json(*options, "--epsilon", 1, "--delta", 1e-5)
    weights, metadata = read_model(out)
    assert not metadata and "useless" in found["warnings"][0]
    assert weights["a.weight"].std() == pytest.approx(4 * 3.7306, rel=0.03)
    assert cli(*options, "--epsilon", 1).exit_code == 2
    cli_json(*options, "--epsilon", 1e9, "--force")
    assert sum(np.abs(w).sum() for w in read_model(out)[0].values()) == pytest.approx(2, rel=1e-3)
