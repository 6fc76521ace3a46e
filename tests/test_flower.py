"""The example app: in one process, and on a real SuperLink and SuperNodes."""

import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import ROOT, SITES
from namespaces import COORDINATOR, network, until, why_not

import silomark

pytest.importorskip("flwr", reason="needs the extra 'flower'")
EXAMPLE = ROOT / "examples/flower"


def assert_traced(server, nodes):
    (key,) = server.glob("run-*/coordinator/owner.key")
    for site in SITES:
        (copy,) = nodes.glob(f"run-*/{site}/model.safetensors")
        assert silomark.verify(copy, key).marked
        assert [found.recipient for found in silomark.trace(copy, key).accused] == [site]
    assert not list(nodes.glob("**/site.key"))


def test_the_example_learns_and_the_server_sees_no_update(tmp_path, monkeypatch):
    from flwr.app import Context, RecordDict
    from flwr.supercore.task_identity import TaskIdentity

    monkeypatch.syspath_prepend(EXAMPLE)
    for name in ("task_id", "run_id", "node_id"):
        monkeypatch.setattr(TaskIdentity, f"_{name}", 1)
    from quickstart import client_app, server_app

    def context(node):
        config = {
            "partition-id": node,
            "silomark-name": SITES[node],
            "silomark-folder": str(tmp_path),
        }
        return Context(1, node, config, RecordDict(), {})

    def send_and_receive(messages, timeout):
        for message in messages:
            message.metadata.__dict__["_message_id"] = "id"
            replies.append(client_app.app(message, context(message.metadata.dst_node_id)))
            yield replies[-1]

    replies, config = [], {"rounds": 4, "fraction-evaluate": 1.0, "out": str(tmp_path / "server")}
    grid = SimpleNamespace(run=SimpleNamespace(run_id=1), get_node_ids=lambda: range(3))
    grid.send_and_receive = lambda *asked, **how: list(send_and_receive(*asked, **how))
    result = server_app.main(grid, SimpleNamespace(run_config=config))
    assert result.evaluate_metrics_clientapp[4]["accuracy"] > 0.9 and not result.arrays
    assert {name for reply in replies for name in reply.content.array_records} == {"silomark"}
    assert_traced(tmp_path / "server", tmp_path)


@pytest.mark.slow
def test_on_a_real_superlink(tmp_path, monkeypatch):
    if reason := why_not():
        pytest.skip(reason)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "0")
    for switch in ("UPDATE_CHECK", "RUNTIME_DEPENDENCY_INSTALLATION"):
        monkeypatch.setenv(f"FLWR_DISABLE_{switch}", "1")
    with network(tmp_path, SITES) as net:
        home = tmp_path / COORDINATOR
        shutil.copytree(EXAMPLE, home / "app")
        (home / "config.toml").write_text(
            '[superlink.here]\naddress = "127.0.0.1:8000"\ninsecure = true\n'
        )
        net.start(
            COORDINATOR,
            "flower-superlink --insecure --host 0.0.0.0 > link.log 2>&1",
            FLWR_HOME=str(home),
        )
        until(
            lambda: (home / "link.log").exists() and "8000" in (home / "link.log").read_text(), 60
        )
        for number, site in enumerate(SITES):
            config = (
                f'partition-id={number} silomark-name="{site}" silomark-folder="{tmp_path}/nodes"'
            )
            line = f"flower-supernode --insecure --superlink $HOST:8000 --node-config '{config}'"
            net.start(site, line, FLWR_HOME=str(tmp_path / site))
        config = f'rounds=1 fraction-evaluate=0.0 out="{home}"'
        (log,) = net.run(
            [COORDINATOR],
            f"flwr run app here --stream --run-config '{config}'",
            FLWR_HOME=str(home),
        )
        assert "Strategy execution finished" in log, log
    assert_traced(home, tmp_path / "nodes")
