"""Reads the measurements as each attacker would, and says what to do about them."""

from typing import Any

from silomark.risk.membership import BLACK_BOX
from silomark.risk.results import LEVEL, Attack, Attribute, Inversion, Membership, Rating, Scenario

_RATINGS: tuple[Rating, ...] = ("low", "medium", "high")
# An insider holds the weights and the recipe. An outsider has to come by them.
_HURDLES = {"black box": 0, "grey box": 1, "white box": 1}
Finding = tuple[int, str]
"""How well an attack works, from 0 to 2, and the evidence."""


def _journalist(attack: Attack, is_real: bool) -> Finding:
    if not attack.rates:
        return int(is_real), "Too few non-members to show a rate."
    rate = attack.rates[-1]
    times = rate.interval[0] / rate.false_positives if is_real else 0
    shown = f"{rate.true_positives:.1%} of members at {rate.false_positives:.1%} false alarms"
    return (times > 1) + (times > 3), f"Picks out {shown}."


def _marketer(attack: Attack, is_real: bool) -> Finding:
    strength = is_real * (1 + (attack.interval[0] > 0.6))
    return strength, f"Ranks a member above a non-member {attack.auc:.0%} of the time."


def _prosecutor(attributes: dict[str, Attribute], inversion: Inversion | None) -> Finding:
    if inversion and inversion.found:
        return 2, "Rebuilds rows that are nearly members' own."
    gains = {name: one.with_model - one.imputed for name, one in attributes.items() if one.found}
    if not gains:
        return 0, "Learns no more about a known member than about anyone."
    name = max(gains, key=gains.__getitem__)
    return 1 + (gains[name] > 0.1), f"Guesses '{name}' {100 * gains[name]:.0f} points better."


def read_results(
    membership: Membership,
    attributes: dict[str, Attribute],
    inversion: Inversion,
    epsilon: float | None,
) -> dict[str, Any]:
    scenarios = []
    for access, hurdle in _HURDLES.items():
        usable = [a for n, a in membership.attacks.items() if hurdle or n in BLACK_BOX]
        real = [(a, membership.found and bool(hurdle or a.p_value < LEVEL)) for a in usable]
        real.sort(key=lambda pair: -pair[0].auc)
        findings = {
            "prosecutor": _prosecutor(attributes, inversion if access == "white box" else None),
            "journalist": max((_journalist(*pair) for pair in real), key=lambda found: found[0]),
            "marketer": _marketer(*real[0]),
        }
        for attacker, (strength, evidence) in findings.items():
            # Values harm more than bare membership does, and many patients more than one.
            impact = strength and (1 if attacker == "journalist" else 2)
            scenarios.append(
                Scenario(
                    attacker=attacker,
                    access=access,
                    evidence=evidence,
                    insider=_RATINGS[strength],
                    outsider=_RATINGS[max(0, strength - hurdle)],
                    impact=_RATINGS[impact],
                )
            )
    worst = max((scenario.insider for scenario in scenarios), key=_RATINGS.index)
    if worst == "low":
        return {
            "scenarios": scenarios,
            "risk": "none found",
            "verdict": "No attack learnt more about the training rows than about other rows.",
            "mitigation": "These attacks call for no mitigation. Stronger ones may exist, and "
            + (f"epsilon {epsilon:g} bounds them." if epsilon else "only [privacy] bounds them."),
        }
    wanted = min(1 if worst == "high" else 3, (epsilon or 9) / 3)
    return {
        "scenarios": scenarios,
        "risk": worst,
        "verdict": "Do not release this model as it is: it gives its training rows away."
        if worst == "high"
        else "Release this model only under contract: it shows something of its training rows.",
        "mitigation": f"Train again under [privacy] with epsilon = {wanted:.2g}, or with a private "
        "estimator. Shorter training, a smaller model or more rows also help, with no guarantee.",
    }
