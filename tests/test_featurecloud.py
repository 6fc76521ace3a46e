"""The apps, driven over loopback as FeatureCloud's API specification 1.1 describes."""

import json
import shutil
import threading
import time
from contextlib import ExitStack
from functools import partial
from http.client import HTTPConnection

import pytest
from helpers import ROOT, SITES, copy_of, patients

import silomark
from silomark.featurecloud import apps, protocol


def call(port, path, body=None):
    connection = HTTPConnection("127.0.0.1", port)
    connection.request("GET" if body is None else "POST", f"/api/{path}", body)
    with connection.getresponse() as reply:
        assert reply.status == 200
        return reply.read()


def control(app, folders):
    """Stands in for the controller. Returns the last statuses, and all that it relayed."""
    with ExitStack() as stack:
        ports, relayed, first = {}, [], next(iter(folders))
        for client, folder in folders.items():
            server = protocol.server(
                ("127.0.0.1", 0), partial(apps.run, app, folder, folder / "out")
            )
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.enter_context(server)
            stack.callback(server.shutdown)
            ports[client] = server.server_port
            setup = {"id": client, "coordinator": client == first, "clients": list(folders)}
            call(ports[client], "setup", json.dumps(setup))
        while True:
            statuses = {client: json.loads(call(port, "status")) for client, port in ports.items()}
            for client, status in statuses.items():
                if status["available"]:
                    relayed.append(call(ports[client], "data"))
                    call(
                        ports[status.get("destination", first)],
                        f"data?client={client}",
                        relayed[-1],
                    )
            seen = statuses.values()
            if all(s["finished"] for s in seen) or any(s["state"] == "error" for s in seen):
                return statuses, b"".join(relayed)
            time.sleep(0.002)


def inputs(folder, seed=0):
    (folder / "out").mkdir(parents=True)
    shutil.copy(ROOT / "examples/featurecloud/config.yml", folder)
    patients(200, seed).to_csv(folder / "patients.csv", index=False)
    return folder


def test_training_leaves_each_site_a_copy_that_traces_to_it(tmp_path):
    folders = {site: inputs(tmp_path / site, seed) for seed, site in enumerate(SITES)}
    statuses, relayed = control("train", folders)
    assert len({status["message"] for status in statuses.values()}) == 1
    key = tmp_path / "north/out/study/coordinator/owner.key"
    for site, folder in folders.items():
        copy = folder / "out/model.safetensors"
        assert [found.recipient for found in silomark.trace(copy, key).accused] == [site]
    assert silomark.evaluate(copy, patients(300, 9)).accuracy > 0.8
    assert silomark.load_weights(copy)["head.bias"].numpy().tobytes() not in relayed


def test_a_sites_error_stays_at_the_site(tmp_path):
    folders = {site: inputs(tmp_path / site) for site in SITES}
    (tmp_path / "east/patients.csv").write_text("age,cost\n1,2\n")
    statuses, _ = control("train", folders)
    assert statuses["east"]["state"] == "error" and "outcome" not in statuses["east"]["message"]
    assert "no column 'outcome'" in (tmp_path / "east/out/error.log").read_text()


@pytest.mark.parametrize("app", ["mark", "privatize", "sanitize"])
def test_the_local_apps_send_nothing(run, tmp_path, app):
    shutil.copy(copy_of(run), inputs(tmp_path))
    statuses, relayed = control(app, {"north": tmp_path})
    model, done = (
        tmp_path / "out/model.safetensors",
        json.loads((tmp_path / f"out/{app}.json").read_text()),
    )
    assert statuses["north"]["finished"] and not relayed
    assert model.read_bytes() != copy_of(run).read_bytes()
    assert (
        done.get("epsilon")
        or done.get("applied")
        or silomark.verify(model, tmp_path / "out/owner.key").marked
    )
