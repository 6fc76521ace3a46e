import numpy as np
import pytest
from helpers import random_weights

import silomark
from silomark.watermark.additive import AdditiveMarker, predicted_score
from silomark.watermark.pattern import Pattern
from silomark.watermark.target import ClearModel
from silomark.watermark.verdict import judge

START = random_weights()


def simulate(rounds=9, between=lambda weights: None, shrinkage=1.0, lie=None):
    """Mark for some rounds. Returns the last weights, and each round's amplitude and boost."""
    key = silomark.create_key(START, owner="Test")
    marker = AdditiveMarker(key, START, rounds=rounds, strength=1)
    model = ClearModel({name: array.copy() for name, array in START.items()})
    amplitudes, boosts = [], [0.0]
    for number in range(1, rounds + 1):
        predicted = lie if lie is not None else predicted_score([marker.pilot.read(model.weights)])
        between(model.weights)
        facts = {"shrinkage": shrinkage, "boost": boosts[-1], "predicted": predicted}
        boosts.append(marker.add_to(model.weights, number, last_marked=number - 1, **facts))
        moved = model.weights["a.weight"] - START["a.weight"] * shrinkage**number
        amplitudes.append(moved.std() / START["a.weight"].std() / np.hypot(1, 0.25))
    return key, marker, model.weights, np.array(amplitudes), np.array(boosts)


def test_mark_grows_over_the_first_third_and_then_holds():
    key, _, weights, amplitudes, boosts = simulate()
    np.testing.assert_allclose(amplitudes, 0.7 * np.array([1 / 3, 2 / 3] + [1] * 7), rtol=0.04)
    assert not boosts.any()
    assert judge(weights, key).wdr > 0.98
    assert (weights["a.bias"] == START["a.bias"]).all()


def test_known_decay_is_made_up():
    def decay(weights):
        for array in weights.values():
            array *= 0.8

    amplitudes = simulate(between=decay, shrinkage=0.8)[3]
    np.testing.assert_allclose(amplitudes[2:], 0.7, rtol=0.04)


def test_pilot_predicts_the_marks_score():
    key, marker, weights, *_ = simulate()
    predicted = predicted_score([marker.pilot.read(weights)])
    assert predicted == pytest.approx(judge(weights, key).score, abs=14)


def test_pilot_answers_unknown_wear_with_more():
    def wear(weights):
        for name, array in weights.items():
            array += 0.15 * (START[name] - array)

    key, _, guided, _, boosts = simulate(between=wear)
    blind_key, _, blind, *_ = simulate(between=wear, lie=1e6)
    assert boosts[-1] > 0.1
    assert judge(guided, key).score > judge(blind, blind_key).score + 3


def test_a_lying_pilot_can_only_add_a_capped_amount():
    *_, amplitudes, boosts = simulate(rounds=30, lie=-1e9)
    assert np.diff(boosts).max() == pytest.approx(0.05)
    assert amplitudes[-1] == pytest.approx(1.5 * 0.7, rel=0.04)
    assert simulate(lie=1e9)[3][-1] == pytest.approx(0.7, rel=0.04)
    assert predicted_score([20.0, 20.0, -1e9]) == 80


def test_removing_the_pilot_leaves_the_mark():
    key, marker, weights, *_ = simulate()
    before = judge(weights, key).score
    Pattern(bytes.fromhex(marker.pilot.seed), key.carriers).add_to(weights, -0.7 / 4)
    assert abs(marker.pilot.read(weights)) < 4
    assert judge(weights, key).score > before - 1
