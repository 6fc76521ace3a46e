"""One sum in each mode, over a wire that fails and under a coordinator that cheats."""

from contextlib import suppress

import numpy as np
import pytest
from federating import Wire, headers
from helpers import MODES
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from silomark.aggregation.base import Part
from silomark.aggregation.sharing import handshake, masked, shamir
from silomark.aggregation.sharing.fixed import FixedPoint
from silomark.errors import ProtocolError, QuorumError, RangeError
from silomark.federation.convener import Abandoned, Convener
from silomark.federation.costs import Costs, Stopwatch
from silomark.federation.link import Link
from silomark.federation.member import Member
from silomark.federation.messages import Spent, Ticket
from silomark.federation.vault import Vault, roster_of
from silomark.keystream import Stream
from silomark.models.layout import Layout
from silomark.study.settings import AggregationSettings
from silomark.wire import read_header

STEPS = {
    "masked": ["Attempt", "Peers", "Sharers", "Included", "Confirmations"],
    "shares": ["Attempt", "Peers", "Included", "Confirmations"],
    "ckks": ["Attempt"],
    "plain": ["Attempt"],
}
SHARED = ["masked", "shares"]


class Holder(Member):
    requests, answer = (), None

    def parts(self, label):
        return [Part(self.weights, Layout.of(self.weights))]


class Party(Wire):
    """Sites that each hold random tensors, and a coordinator that has admitted them."""

    def __init__(self, mode, rows=(10,) * 7, size=50, fixed=None, **settings):
        self.settings, self.fixed = AggregationSettings(mode=mode, **settings), fixed
        self.rows = {f"s{number}": count for number, count in enumerate(rows)}
        self.vaults, random = {site: Vault() for site in self.rows}, np.random.default_rng(0)
        self.roster = roster_of("", self.vaults)
        super().__init__({})
        for site, count in self.rows.items():
            self.sites[site] = Holder(site, count, self.settings, self.roster, self.vaults[site])
            self.sites[site].weights = {
                "w": random.normal(size=size).astype(np.float32),
                "bn.running_var": random.uniform(0, 5e4, 3),
            }
        self.layout = Layout.of(self.sites["s0"].weights)
        self.restart()

    def restart(self):
        link = Link(self, Costs(), Stopwatch())
        self.convener = Convener(self.settings, self.roster, link, fixed=self.fixed)
        self.convener.admit()
        self.log.clear()

    def drop(self, at):
        """Each of these sites falls silent when it reaches its step."""
        self.meddle = lambda site, step, reply: [] if at.get(site) == step else [reply]

    def sum(self, label="round 1"):
        rows, (self.held,) = self.convener.sum(label, self.rows, [self.layout], "upload")
        return rows

    def opened(self, offsets=None):
        frames = self.held.export(offsets)
        return self.sites["s0"].side_for(frames).open(frames, self.layout)

    def assert_is_fedavg_of(self, rows):
        for name, found in self.opened().items():
            models = [self.sites[site].weights[name] for site in rows]
            expected = np.average(models, axis=0, weights=[self.rows[site] for site in rows])
            np.testing.assert_allclose(found, expected, rtol=1e-7, atol=3e-5, err_msg=name)

    def steps(self, site="s0"):
        return [headers(request)[1][0] for name, request, _ in self.log if name == site]

    def message(self, site, step):
        """The frames of a site's request and reply, without the ticket and the timings."""
        request, reply = next(
            (q, a) for name, q, a in self.log if name == site and headers(q)[1][0] == step
        )
        return request[1:], reply[1:-1]


@pytest.mark.parametrize("mode", MODES)
@settings(max_examples=40)
@given(
    data=st.data(), rows=st.lists(st.sampled_from([3, 70, 400_000, 10**12]), min_size=3, max_size=9)
)
def test_sum_is_fedavg_of_its_sites_or_a_clean_failure_whoever_drops_out(mode, data, rows):
    party = Party(mode, rows)
    at = data.draw(st.dictionaries(st.sampled_from([*party.rows]), st.sampled_from(STEPS[mode])))
    party.drop(at)
    try:
        included = party.sum()
    except Abandoned:
        assert "Confirmations" in at.values()
    except QuorumError:
        assert len(rows) - len(at) < 3
    else:
        assert party.rows.keys() - at.keys() <= included.keys()
        assert len(included) >= 3
        party.assert_is_fedavg_of(included)


@pytest.mark.parametrize(("mode", "step"), [(m, s) for m in SHARED for s in STEPS[m]])
def test_drop_outs_above_the_threshold_need_no_second_attempt(mode, step):
    party = Party(mode)
    party.drop({"s2": step, "s6": step})
    included = party.sum()
    assert party.steps() == STEPS[mode]
    assert len(included) == (7 if step in ("Included", "Confirmations") else 5)
    party.assert_is_fedavg_of(included)


@pytest.mark.parametrize(("mode", "step"), [(m, s) for m in SHARED for s in STEPS[m][:-1]])
def test_below_the_threshold_survivors_go_again_with_fresh_keys(mode, step):
    party = Party(mode)
    party.drop(dict.fromkeys(["s4", "s5", "s6"], step))
    assert [*party.sum()] == ["s0", "s1", "s2", "s3"]
    party.assert_is_fedavg_of(["s0", "s1", "s2", "s3"])
    keys = [h["keys"]["channel"] for kind, h in headers(party.replies) if kind == "Advertised"]
    assert len(set(keys)) == len(keys) == 7 + 4


@pytest.mark.parametrize("mode", SHARED)
def test_once_shares_were_asked_for_the_sites_are_fixed_through_a_restart(mode, tmp_path):
    party = Party(mode, fixed=tmp_path / "fixed.json")
    party.drop(dict.fromkeys(["s4", "s5", "s6"], "Confirmations"))
    with pytest.raises(Abandoned, match="without s4, s5, s6"):
        party.sum()
    party.drop({})
    party.away = {"s6"}
    party.restart()
    with pytest.raises(Abandoned, match="without s6"):
        party.sum()
    assert not party.log

    party.fixed = None  # A coordinator that forgets on purpose gets nothing from the sites.
    party.restart()
    with pytest.raises(Abandoned):
        party.sum()
    assert "again, over other sites" in party.refusal

    party.away = set()
    party.restart()
    party.assert_is_fedavg_of(party.sum())


@pytest.mark.parametrize("threshold", [4, 7])
def test_shares_travel_only_beyond_the_threshold(threshold):
    party = Party("shares", threshold=threshold)
    party.assert_is_fedavg_of(party.sum())
    assert len(party.message("s3", "Peers")[1]) == 2 * (7 - threshold)


DAMAGE = {
    "truncated": lambda reply: [reply[:-2]],
    "cut frame": lambda reply: [[*reply[:-2], reply[-2][:-1], reply[-1]]],
    "oversized": lambda reply: [[*reply[:-1], reply[-2], reply[-1]]],
    "trailing": lambda reply: [[*reply, b"more"]],
    "malformed": lambda reply: [[reply[0], b"\x80\x04 pickle", *reply[2:]]],
    "stale": lambda reply: [[Ticket(id="an old one").frame(), *reply[1:]]],
    "empty": lambda reply: [[]],
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(("mode", "step"), [(m, s) for m in MODES for s in STEPS[m]])
def test_a_bad_reply_costs_only_its_sender(mode, step, damage):
    party = Party(mode)
    party.meddle = lambda *key_and_reply: (
        DAMAGE[damage](key_and_reply[2]) if key_and_reply[:2] == ("s1", step) else key_and_reply[2:]
    )
    included = party.sum()
    assert ("s1" in included) == (step in ("Included", "Confirmations"))
    assert len(included) >= 6
    party.assert_is_fedavg_of(included)


@pytest.mark.parametrize("mode", MODES)
def test_repeated_and_stale_replies_are_not_counted(mode):
    party = Party(mode)
    stale = [Ticket(id="old").frame(), Spent(seconds={}).frame()]
    party.meddle = lambda site, step, reply: [stale, reply, reply]
    assert len(party.sum()) == 7
    party.assert_is_fedavg_of(party.rows)


def test_a_wrong_share_of_a_seed_never_becomes_a_wrong_sum():
    party = Party("masked")
    party.meddle = lambda site, step, reply: [
        [reply[0], bytes(len(reply[1])), reply[2]] if step == "Confirmations" else reply
    ]
    with pytest.raises(Abandoned, match="wrong share"):
        party.sum()


def is_uniform(words):
    tests = words / 2**32, (words & 0xFFFF) / 2**16 + 2**-17
    return all(stats.kstest(values, "uniform").pvalue > 1e-8 for values in tests)


def words_of(frames):
    return np.frombuffer(b"".join(frames), "<u4")


@pytest.mark.parametrize("mode", SHARED)
def test_all_that_the_coordinator_holds_is_uniform_and_never_repeats(mode):
    party, seen = Party(mode, size=30_000), []
    for site in party.sites.values():
        site.weights["w"][:] = 0
    for _ in range(2):  # The same sum again, as after a resume.
        party.sum()
        seen += [*party.held.export()]
    large = [np.frombuffer(f, "<u4") for f in party.replies + seen if len(f) > 100_000]
    assert len(large) >= 16
    assert all(map(is_uniform, large))
    assert all(is_uniform(large[n][:30_000] - large[0][:30_000]) for n in range(1, len(large)))
    assert not party.opened()["w"].any()


def test_a_recorded_round_and_one_sites_keys_give_the_sum_and_no_update():
    party = Party("masked", (10,) * 4, size=30_000)
    party.sum()
    session = handshake.Session(read_header(iter(party.message("s0", "Peers")[0]), handshake.Peers))
    revealed = np.stack([words_of(party.message(site, "Confirmations")[1]) for site in party.rows])
    seeds = map(shamir.words_to_seed, shamir.rebuild(range(4), revealed).reshape(4, -1))
    key = party.sites["s0"].side(party.convener.key)
    bare = []
    for number, (site, seed) in enumerate(zip(party.rows, seeds, strict=True)):
        upload = words_of(party.message(site, "Sharers")[1][:1]).copy()
        pads = key._streams(session.id, 0, "".join("01"[n == number] for n in range(4)))
        for stream, sign in [(Stream(seed), 1), *pads]:
            masked.WORDS.add(upload, masked.WORDS.draw(stream, len(upload)), -sign)
        own = next(FixedPoint(party.layout).encode(party.sites[site].weights, 1 / 4))
        bare.append(upload - own.view(np.uint32))
    # With every self mask and pad off, only the pairwise masks remain, and only all four cancel.
    assert not np.sum(bare, axis=0, dtype=np.uint32).any()
    assert all(map(is_uniform, [*bare, bare[1] + bare[2], bare[0] + bare[1] + bare[2]]))


def test_a_site_never_gives_both_shares_for_one_peer():
    party = Party("masked")
    party.sum()
    ticket, site = Ticket(id="again").frame(), party.sites["s0"]
    without = handshake.Included(sites=tuple(party.rows)[:-1]).frame()
    for request in (party.message("s0", "Confirmations")[0], [without]):
        with pytest.raises(ProtocolError):
            list(site.handle([ticket, *request]))


def changed(request, kind, change):
    header = read_header(iter(request[1:]), kind)
    return [request[0], change(header).frame(), *request[2:]]


def with_own_key(peers):
    theirs = peers.advertised["s1"]
    forged = theirs.model_copy(update={"keys": peers.advertised["s2"].keys})
    return handshake.Peers(advertised=peers.advertised | {"s1": forged})


@pytest.mark.parametrize("mode", SHARED)
@pytest.mark.parametrize(
    ("kind", "change", "cause"),
    [
        (handshake.Peers, with_own_key, "signature"),
        (
            handshake.Peers,
            lambda peers: handshake.Peers(advertised=dict([*peers.advertised.items()][:4])),
            "fewer than 5",
        ),
        (handshake.Included, lambda _: handshake.Included(sites=("s0",) * 5), "not in the step"),
        (
            handshake.Confirmations,
            lambda c: handshake.Confirmations(
                signatures=dict.fromkeys(c.signatures, c.signatures["s0"])
            ),
            "signature",
        ),
    ],
)
def test_a_site_notices_a_cheating_coordinator(mode, kind, change, cause):
    party = Party(mode)
    party.forge = lambda site, step, request: (
        changed(request, kind, change) if (site, step) == ("s0", kind.__name__) else request
    )
    with suppress(QuorumError):
        party.sum()
    assert cause in party.refusal


@pytest.mark.parametrize("mode", SHARED)
def test_marks_survive_drop_outs_and_never_wrap(mode):
    party = Party(mode, weight_limit=1000)
    party.drop({"s1": STEPS[mode][-3]})
    party.sum()
    before, offsets = party.opened()["w"], {"w": np.linspace(-400, 400, 50, dtype=np.float32)}
    party.held.total.add(offsets)
    np.testing.assert_allclose(party.opened(offsets)["w"], before + 2 * offsets["w"], atol=2e-4)
    with pytest.raises(RangeError, match="'w'"):
        party.held.total.add(offsets)


@pytest.mark.parametrize("mode", SHARED)
def test_a_hundred_sites_with_thirty_dropping_out(mode):
    party = Party(mode, range(1, 101), size=10)
    party.drop({f"s{number}": STEPS[mode][number % 4] for number in range(1, 91, 3)})
    party.assert_is_fedavg_of(party.sum())
    assert party.steps() == STEPS[mode]
