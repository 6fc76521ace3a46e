"""Whole studies in which sites come and go."""

import pytest
from federating import Federation, headers
from helpers import largest_gap, patients, study

import silomark
from silomark.aggregation.base import Attempt
from silomark.errors import ProtocolError, QuorumError
from silomark.federation import messages
from silomark.federation.vault import Vault, roster_of
from silomark.jobs import running

NAMES = ["a", "b", "c", "d"]


def four_sites(folder, rounds=6, **sections):
    sites = {name: folder / f"{name}.csv" for name in NAMES}
    for seed, path in enumerate(sites.values()):
        patients(60 + 20 * seed, seed).to_csv(path, index=False)
    return study(sites, data={"label": "outcome"}, training={"rounds": rounds}, **sections)


def assert_each_copy_traces(federation, sites):
    for site in sites:
        assert silomark.verify(federation.outcomes[site], federation.key).wdr > 0.95
        found = silomark.trace(federation.outcomes[site], federation.key).accused
        assert [one.recipient for one in found] == [site]


class Stop(Exception):
    pass


def run_until(federation, rounds):
    def on_round(progress):
        if progress.rounds_done == rounds:
            raise Stop

    with pytest.raises(Stop):
        federation.run(on_round)


@pytest.mark.parametrize("mode", ["masked", "shares", "ckks"])
def test_a_site_misses_rounds_restarts_and_rejoins(tmp_path, mode):
    federation = Federation(four_sites(tmp_path, aggregation={"mode": mode}))

    def on_round(progress):
        federation.away = {"d"} if progress.rounds_done in (1, 2) else set()
        if progress.rounds_done == 3:
            federation.restart("d")

    progress = federation.run(on_round)
    assert (progress.short, progress.skipped) == ([2, 3], [])
    assert progress.history[-1].metrics.accuracy > 0.75
    assert_each_copy_traces(federation, NAMES)


def test_losing_the_quorum_waits_and_trains_nobody_twice(tmp_path):
    whole, broken = (Federation(four_sites(tmp_path, rounds=2)) for _ in range(2))
    broken.key, trained, waits = whole.key, [], []
    whole.run()
    learner = broken.sites["a"]._learner
    learner.train = lambda number, train=learner.train: (trained.append(number), train(number))
    broken.meddle = lambda site, step, reply: (
        [] if site in "cd" and step == "Sharers" and trained == [1, 2] and not waits else [reply]
    )
    broken.run(wait=waits.append)
    assert "Only 2 site(s)" in str(*waits)
    assert trained == [1, 2]
    assert largest_gap(whole.outcomes["a"], broken.outcomes["a"]) == 0


def test_without_a_quorum_the_error_names_who_is_missing(tmp_path):
    federation = Federation(four_sites(tmp_path))
    federation.away = {"b", "c"}
    with pytest.raises(QuorumError, match="'b': It is not connected"):
        federation.run()


@pytest.mark.parametrize("number", [1, 3, 6])
def test_a_round_that_cannot_be_unmasked_is_skipped(tmp_path, number):
    federation, done = Federation(four_sites(tmp_path)), [-1]
    federation.meddle = lambda site, step, reply: (
        [] if site in "cd" and step == "Confirmations" and done[-1] == number - 1 else [reply]
    )
    progress = federation.run(lambda progress: done.append(progress.rounds_done))
    assert progress.skipped == [number]
    assert_each_copy_traces(federation, NAMES)


def test_a_site_that_misses_the_end_still_gets_its_copy_before_keys_are_forgotten(tmp_path):
    federation = Federation(four_sites(tmp_path))
    federation.run(
        lambda progress: federation.away.update("d" * (progress.rounds_done == 6)),
        wait=lambda _: federation.away.clear(),
    )
    assert "d" not in federation.outcomes
    with pytest.raises(ProtocolError, match="before this site had its copy"):
        federation.sites["d"].close()
    federation.coordinator.deliver()
    federation.coordinator.close()
    assert not any(vault.keys for vault in federation.vaults.values())
    assert_each_copy_traces(federation, NAMES)


@pytest.mark.parametrize("method", ["additive", "projection"])
def test_a_site_joins_later_and_another_is_removed(tmp_path, method):
    watermark = {"method": method} | ({"projection": {"bits": 48}} if method != "additive" else {})
    federation = Federation(four_sites(tmp_path, watermark=watermark), tmp_path)
    federation.enrol(["a", "b", "c"])
    run_until(federation, 3)
    (old,) = federation.vaults["a"].keys
    federation.log.clear()
    federation.enrol(["b", "c", "d"])
    federation.run()
    attempts = [header for kind, header in headers(federation.requests) if kind == "Attempt"]
    (new,) = {header["key"] for header in attempts}
    assert new not in federation.vaults["a"].keys
    # A second sum of statistics would differ from the first by the newcomer's.
    assert "statistics" not in {header["label"] for header in attempts}
    assert_each_copy_traces(federation, "bcd")

    under_old = Attempt(label="final", key=old, sites=("b", "c", "d"), total_rows=999)
    with pytest.raises(ProtocolError, match="former site"):
        next(federation.sites["b"].handle([messages.Ticket(id="").frame(), under_old.frame()]))


def test_a_coordinator_cannot_slip_in_a_key_of_its_own(tmp_path):
    federation, impostor = (Federation(four_sites(tmp_path)) for _ in range(2))
    # It seals a key to the real site b, as if from site a, with an identity that it made up.
    impostor.sites["a"]._roster = federation.plan.roster
    ticket = messages.Ticket(id="").frame()
    dealt = list(impostor.sites["a"].handle([ticket, messages.Deal(to=("b",)).frame()]))
    with pytest.raises(ProtocolError, match="signature"):
        next(
            federation.sites["b"].handle([ticket, messages.Adopt(dealer="a").frame(), *dealt[2:4]])
        )
    swapped = roster_of("", federation.vaults | {"a": Vault()})
    with pytest.raises(ProtocolError, match="another study or roster"):
        next(
            federation.sites["b"].handle(
                [ticket, messages.Open(roster=swapped.fingerprint).frame()]
            )
        )
    assert not federation.vaults["b"].keys


def test_updates_that_wait_on_disk_give_the_same_model(tmp_path, monkeypatch):
    plan = four_sites(tmp_path, rounds=2)
    silomark.train(plan, tmp_path / "memory")
    monkeypatch.setattr(running, "_MOST_VALUES_IN_MEMORY", 0)
    silomark.train(plan, tmp_path / "disk", key=tmp_path / "memory/coordinator/owner.key")
    copies = (tmp_path / run / "sites/a/model.safetensors" for run in ("memory", "disk"))
    assert largest_gap(*copies) == 0
