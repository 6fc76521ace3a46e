import copy
import gc
import types

import numpy as np
import pytest
import torch
from federating import Federation, headers
from helpers import MODES, SITES, copy_of, key_of, largest_gap, patients, study, table_study
from tenseal import sealapi
from torch import nn
from torch.utils.data import TensorDataset

import silomark
from silomark.aggregation.base import Attempt
from silomark.aggregation.keyring import CommonKey
from silomark.aggregation.sharing.pads import PadKey
from silomark.data.splitting import split
from silomark.errors import ProtocolError, RangeError
from silomark.federation import messages
from silomark.federation.site import Site
from silomark.models.weights import read_model


@pytest.mark.parametrize("mode", MODES)
def test_round_is_the_weighted_average_of_plain_torch_steps(tmp_path, mode):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))
    sizes = dict(zip(SITES, (3, 40, 4000), strict=True))
    data = {
        s: TensorDataset(torch.randn(n, 5) * 900, torch.arange(n) % 3) for s, n in sizes.items()
    }
    training = {"rounds": 1, "local_epochs": 2, "batch_size": 4000, "max_gradient_norm": 1e9}
    settings = {"training": training, "watermark": {"enabled": False}}
    settings |= {"aggregation": {"mode": mode}, "guard": {"enabled": False}}
    silomark.train_module(model, data, tmp_path, owner="Test", settings=settings)

    states, rows = [], []
    for site, dataset in data.items():
        x, y = dataset[split(len(dataset), None, share=0.2, seed=0, site=site)[0]]
        local = copy.deepcopy(model)
        optimizer = torch.optim.SGD(local.parameters(), 0.05, momentum=0.9)
        for _ in range(2):
            optimizer.zero_grad()
            nn.functional.cross_entropy(local(x), y).backward()
            optimizer.step()
        states.append(local.state_dict())
        rows.append(len(y))
    assert rows == [2, 32, 3200]
    found = read_model(copy_of(tmp_path))[0]
    assert found["1.running_var"].max() > 20_000
    assert found["1.num_batches_tracked"].dtype == np.int64
    for name, array in found.items():
        expected = np.average([state[name].numpy() for state in states], axis=0, weights=rows)
        np.testing.assert_allclose(array, expected, rtol=1e-5, atol=2e-5, err_msg=name)


@pytest.mark.parametrize(
    ("method", "aggregation", "mode"),
    [
        ("additive", {}, "masked"),
        ("additive", {"mode": "shares"}, "shares"),
        ("additive", {"mode": "ckks"}, "ckks"),
        ("projection", {}, "ckks"),
    ],
)
def test_hidden_training_equals_plain_training(tmp_path, method, aggregation, mode):
    settings = {"training": {"rounds": 1}, "watermark": {"method": method}}
    hidden, run = table_study(tmp_path, aggregation=aggregation, **settings), tmp_path / "hidden"
    report = silomark.train(hidden, run)
    plain = table_study(tmp_path, aggregation={"mode": "plain"}, **settings)
    silomark.train(plain, tmp_path / "plain", key=key_of(run))
    assert (report.verdict.marked, report.mode) == (True, mode)
    assert 0 < largest_gap(copy_of(run), copy_of(tmp_path / "plain")) < 1e-5
    assert [one.recipient for one in silomark.trace(copy_of(run), key_of(run)).accused] == ["north"]


def test_relu_loss_marks_in_the_clear(tmp_path):
    mark = {"method": "projection", "projection": {"loss": "relu"}}
    settings = table_study(tmp_path, aggregation={"mode": "plain"}, watermark=mark)
    assert silomark.train(settings, tmp_path / "run").wdr == 1


def test_workers_give_the_model_that_one_process_does(tmp_path):
    for name, workers, key in (("one", 1, None), ("two", 2, key_of(tmp_path / "one"))):
        settings = table_study(tmp_path, training={"workers": workers, "rounds": 1})
        silomark.train(settings, tmp_path / name, key=key)
    assert largest_gap(copy_of(tmp_path / "one"), copy_of(tmp_path / "two")) < 1e-5


def test_divergence_in_a_worker_names_site_and_tensor(tmp_path):
    settings = table_study(tmp_path, training={"workers": 2, "learning_rate": 1e9})
    with pytest.raises(RangeError, match=r"Site '\w+', round 1: Tensor 'hidden1.weight'"):
        silomark.train(settings, tmp_path / "run")
    assert not copy_of(tmp_path / "run").exists()


def test_a_share_of_the_sites_is_drawn_each_round(tmp_path):
    sites = {f"s{number}": tmp_path / f"{number}.csv" for number in range(8)}
    for number, path in enumerate(sites.values()):
        patients(20 + 5 * number, number).to_csv(path, index=False)
    settings = study(sites, data={"label": "outcome"}, training={"fraction": 0.5, "rounds": 5})
    federation = Federation(settings)
    progress = federation.run()
    asked = [h for kind, h in headers(federation.requests) if kind == "Attempt"][8:-8]
    assert [h["label"] for h in asked] == [f"round {n}" for n in range(1, 6) for _ in range(4)]
    assert len({tuple(h["sites"]) for h in asked}) > 1
    assert list(progress.rows.values()) == [16, 20, 24, 28, 32, 36, 40, 44]
    assert all(h["total_rows"] == sum(progress.rows[site] for site in h["sites"]) for h in asked)
    assert progress.history[-1].sites == 8


@pytest.mark.parametrize("mode", ["masked", "shares", "ckks"])
def test_coordinator_gets_no_secret_and_only_the_listed_figures(tmp_path, mode):
    federation = Federation(table_study(tmp_path, aggregation={"mode": mode}))
    federation.run()
    replies, key = federation.replies, federation.key
    assert all(type(frame) is bytes for frame in federation.requests + replies)
    figures = {"rows", "pilot", "metrics", "seconds"}
    assert {name for _, header in headers(replies) for name in header} - figures <= {
        *("id", "keys", "current", "signature")
    }
    everything = b"".join(federation.requests + replies)
    (common,) = federation.vaults["north"].keys.values()
    for secret in (key.seed("fingerprint"), key.seed("mark"), common.secret[-32:]):
        assert secret not in everything
        assert secret.hex().encode() not in everything

    coordinator = federation.coordinator
    del coordinator._link.transport  # In this one process, it leads to the sites themselves.
    del coordinator._duties, coordinator._recipients
    seen, frontier = {}, [coordinator]
    while frontier:
        item = frontier.pop()
        if id(item) not in seen and not isinstance(
            item, type | types.ModuleType | types.FunctionType
        ):
            seen[id(item)] = item
            frontier += gc.get_referents(item)
    forbidden = silomark.SiteKey | sealapi.SecretKey | sealapi.Decryptor | Site | PadKey | CommonKey
    assert not any(isinstance(item, forbidden) for item in seen.values())


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    federation = Federation(table_study(tmp_path_factory.mktemp("site")))
    federation.run()
    return federation


def attempt(sites=SITES, total_rows=248, label="final", key="KEY"):
    return Attempt(label=label, key=key, sites=sites, total_rows=total_rows).frame()


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (attempt(SITES[:2]), "fewer than 3 sites"),
        (attempt(("north", "north", "invented")), "fewer than 3 sites"),
        (attempt(total_rows=120), "fewer than 3 sites"),
        (attempt(label="round 1"), "no part in"),
        (attempt(key="its own"), "does not hold"),
        (attempt().replace(b"SMRK\x01", b"SMRK\x02"), "version 2"),
        (attempt()[:-4], "malformed"),
        (b"\x80\x04pickle", "no valid header"),
        (messages.Tested(pilot=None).frame(), "out of turn"),
        (messages.Train(round=4).frame(), "out of turn"),
        (messages.Open(roster="x").frame(), "another study or roster"),
        (messages.Deal(to=("the coordinator",)).frame(), "not on the roster"),
    ],
)
def test_site_refuses_bad_requests_before_sending_anything(federation, frame, cause):
    (key,) = federation.vaults["north"].keys
    request = [messages.Ticket(id="1").frame(), frame.replace(b"KEY", key.encode())]
    with pytest.raises(ProtocolError, match=cause):
        next(federation.sites["north"].handle(request))


def test_site_refuses_a_model_of_the_wrong_length(federation):
    request = next(r for _, r, _ in federation.log if headers(r)[1][0] == "Train")
    for frames, cause in ((request[:-1], "ended early"), (request + request[-1:], "longer")):
        with pytest.raises(ProtocolError, match=cause):
            next(federation.sites["north"].handle(frames))
