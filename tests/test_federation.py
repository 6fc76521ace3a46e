import copy
import gc
import json
import types

import numpy as np
import pytest
import torch
from helpers import SITES, copy_of, key_of, largest_gap, patients, study, table_study
from tenseal import sealapi
from torch import nn
from torch.utils.data import TensorDataset

import silomark
from silomark.aggregation.plain import PlainSite
from silomark.data.splitting import split
from silomark.engines.local import local_engine
from silomark.errors import ProtocolError, RangeError
from silomark.federation import messages
from silomark.federation.coordinator import Coordinator
from silomark.federation.site import Site
from silomark.jobs.preparing import prepare_study
from silomark.models.weights import read_model


class Recorded:
    def __init__(self, site, log):
        self.site, self.log = site, log

    def handle(self, request):
        request = list(request)
        reply = list(self.site.handle(request))
        self.log.append((request, reply))
        return iter(reply)


def federate(settings, side):
    """Run a study by hand. Returns the coordinator, the sites, and all that was exchanged."""
    prepared, log = prepare_study(settings), []
    key = prepared.new_key()
    plan = prepared.plan(key)
    sites = {
        name: Site(plan, side, prepared.learner(name), prepared.start, lambda _: None)
        for name in settings.sites
    }
    coordinator = Coordinator(plan, prepared.start, key)
    with local_engine({name: Recorded(site, log) for name, site in sites.items()}, 1) as transport:
        coordinator.run(transport)
    return coordinator, sites, log, key


def headers(frames):
    return [json.loads(frame[5:]) for frame in frames if frame.startswith(b"SMRK\x01")]


def test_round_is_the_weighted_average_of_plain_torch_steps(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))
    sizes = dict(zip(SITES, (3, 40, 4000), strict=True))
    data = {
        s: TensorDataset(torch.randn(n, 5) * 900, torch.arange(n) % 3) for s, n in sizes.items()
    }
    training = {"rounds": 1, "local_epochs": 2, "batch_size": 4000, "max_gradient_norm": 1e9}
    settings = {"training": training, "watermark": {"enabled": False}}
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


@pytest.mark.parametrize("method", ["additive", "projection"])
def test_encrypted_training_equals_plain_training(tmp_path, method):
    settings = {"training": {"rounds": 1}, "watermark": {"method": method}}
    encrypted = silomark.train(table_study(tmp_path, **settings), tmp_path / "ckks")
    plain = table_study(tmp_path, aggregation={"mode": "plain"}, **settings)
    silomark.train(plain, tmp_path / "plain", key=key_of(tmp_path / "ckks"))
    assert encrypted.verdict.marked
    assert 0 < largest_gap(copy_of(tmp_path / "ckks"), copy_of(tmp_path / "plain")) < 1e-5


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
    coordinator, _, log, _ = federate(settings, silomark.SiteKey.generate())
    asked = [h for request, _ in log for h in headers(request) if h["kind"] == "train"]
    assert [h["round"] for h in asked] == [number for number in range(1, 6) for _ in range(4)]
    assert len({tuple(h["sites"]) for h in asked}) > 1
    rows = coordinator.progress.rows
    assert list(rows.values()) == [16, 20, 24, 28, 32, 36, 40, 44]
    assert all(h["total_rows"] == sum(rows[site] for site in h["sites"]) for h in asked)
    assert coordinator.progress.history[-1].sites == 8


def test_coordinator_gets_only_ciphertext_and_the_listed_figures(tmp_path, site_key):
    coordinator, _, log, key = federate(table_study(tmp_path), site_key)
    replies = [frame for _, reply in log for frame in reply]
    assert all(type(frame) is bytes for pair in log for frames in pair for frame in frames)
    assert {name for header in headers(replies) for name in header} == {
        *("kind", "rows", "round", "pilot", "metrics", "seconds")
    }
    assert all(frame.startswith((b"SMRK", b"\x5e\xa1")) for frame in replies)  # SEAL's magic.
    sent = b"".join(frame for request, _ in log for frame in request)
    for secret in (key.seed("fingerprint"), key.seed("mark")):
        assert secret not in sent
        assert secret.hex().encode() not in sent

    del coordinator._transport  # In this one process, it leads to the sites themselves.
    seen, frontier = {}, [coordinator]
    while frontier:
        item = frontier.pop()
        if id(item) not in seen and not isinstance(
            item, type | types.ModuleType | types.FunctionType
        ):
            seen[id(item)] = item
            frontier += gc.get_referents(item)
    forbidden = silomark.SiteKey | sealapi.SecretKey | sealapi.Decryptor | Site
    assert not any(isinstance(item, forbidden) for item in seen.values())


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    settings = table_study(tmp_path_factory.mktemp("site"), aggregation={"mode": "plain"})
    _, sites, log, _ = federate(settings, PlainSite())
    model = next(request[1:] for request, _ in log if b'"train"' in request[0])
    return sites["north"], model


def train(sites=SITES, total_rows=248):
    return messages.Train(round=1, sites=sites, total_rows=total_rows).frame()


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (train(SITES[:2]), "fewer than 3 sites"),
        (train(("north", "north", "invented")), "fewer than 3 sites"),
        (train(total_rows=120), "fewer than 3 sites"),
        (train().replace(b"SMRK\x01", b"SMRK\x02"), "version 2"),
        (train()[:-4], "malformed"),
        (b"\x80\x04pickle", "no valid header"),
        (messages.Joined(rows=1).frame(), "only a coordinator"),
        (
            messages.Open(study="x", commitment=None, pilot=None, rotations=()).frame(),
            "another study",
        ),
    ],
)
def test_site_refuses_bad_requests_before_sending_anything(site, frame, cause):
    with pytest.raises(ProtocolError, match=cause):
        next(site[0].handle([frame, *site[1]]))


def test_site_refuses_a_model_of_the_wrong_length(site):
    for model, cause in (([], "ended early"), (site[1] * 2, "longer")):
        with pytest.raises(ProtocolError, match=cause):
            next(site[0].handle([train(), *model]))
