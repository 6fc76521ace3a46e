"""The deployment guide, word for word, on real FLARE processes and through real faults."""

import json
import os
import re
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import HEART_SITES, blocks, cli, cli_json, copy_of, key_of, largest_gap, write_heart
from namespaces import COORDINATOR, network, until, why_not

import silomark
from silomark.errors import ProtocolError, StudyError
from silomark.federation.vault import Vault
from silomark.identity import Roster
from silomark.jobs.deployed.papers import Approval, Charter

GUIDE = "docs/deployment.md"
OPEN, JOIN, APPROVE, LOOK, ACCEPT, START_SITE, START = "".join(blocks(GUIDE, "sh")).splitlines()
CONNECT = """
import socket, ssl, sys
context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
context.load_cert_chain(sys.argv[2] + "/server.crt", sys.argv[2] + "/server.key")
with context.wrap_socket(socket.create_connection((sys.argv[1], 8002), 2)) as tls:
    try:
        print("dropped" if not tls.recv(1) else "let in")
    except TimeoutError:
        print("let in")
    except OSError:
        print("dropped")
"""


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    """The guide's steps 1 to 4."""
    if reason := why_not() or (find_spec("nvflare") is None and "needs the extra 'flare'"):
        pytest.skip(reason)
    folder = tmp_path_factory.mktemp("machines")
    with network(folder, HEART_SITES) as net, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        hub = folder / COORDINATOR
        (hub / "heart.toml").write_text(*blocks(GUIDE, "toml"))
        net.run([COORDINATOR], OPEN)
        for site, path in write_heart(folder).items():
            shutil.copy(path, folder / site)
            shutil.copy(hub / "study/invitation.json", folder / site)
        net.run(HEART_SITES, JOIN)
        for site in HEART_SITES:
            shutil.copy(folder / site / f"site/{site}.request", hub)
        net.run([COORDINATOR], APPROVE)
        for site in HEART_SITES:
            shutil.copy(hub / f"study/approvals/{site}.approval", folder / site)
        shown = net.run(HEART_SITES, LOOK, code=1)
        (net.fingerprint,) = {re.search(r"Fingerprint: (\S+)", text)[1] for text in shown}
        net.run(HEART_SITES, ACCEPT, FINGERPRINT=net.fingerprint)
        yield net


def text_of(path):
    return path.read_text() if path.exists() else ""


@pytest.fixture(scope="module")
def run(net):
    """Step 5, with a site killed as it uploads, a partition, and the coordinator killed."""
    study, seen = net.folder / COORDINATOR / "study", SimpleNamespace()
    running = {site: net.start(site, START_SITE) for site in HEART_SITES}
    running[COORDINATOR] = net.start(COORDINATOR, START)

    until(lambda: "Round 1 " in text_of(study / "silomark.log"))
    net.throttle("va", "300kbit")  # So that an upload lasts long enough to be hit.
    sent = net.folder / "va/site/sent.jsonl"
    uploads = text_of(sent).count('"asked": "Sharers"')
    until(lambda: text_of(sent).count('"asked": "Sharers"') > uploads)
    running["va"].kill()
    net.plug("hungarian", "down")
    until(lambda: not net.processes("va"), 20)
    net.throttle("va", "1gbit")
    seen.secrets = [
        secret
        for site in HEART_SITES
        for vault in [json.loads((net.folder / site / "site/site.key").read_text())]
        for secret in (vault["identity"], vault["keys"][0]["secret"])
    ]
    # The same server's kit, made once by this study's authority and once by another.
    net.run(["va"], "silomark coordinator open ../coordinator/heart.toml --host $HOST --out own")
    (net.folder / "connect.py").write_text(CONNECT)
    seen.strangers = [
        net.run(["va"], f"python ../connect.py $HOST {kit}/flare/silomark/prod_00/$HOST/startup")[0]
        for kit in (study, "own")
    ]
    until(lambda: "Waiting." in text_of(study / "silomark.log"))
    seen.status = cli_json("coordinator", "status", study)
    running["va"] = net.start("va", START_SITE)
    net.plug("hungarian", "up")

    until(lambda: "Round 9 " in text_of(study / "silomark.log"))
    running[COORDINATOR].kill()
    until(lambda: not net.processes(COORDINATOR), 20)
    seen.held = b"".join(path.read_bytes() for path in study.rglob("*") if path.is_file())
    running[COORDINATOR] = net.start(COORDINATOR, START)
    for party, process in running.items():
        assert process.wait(240) == 0, net.printed(party)
    return seen


def test_faults_lose_nothing_of_the_one_machine_result(net, run, tmp_path):
    study = net.folder / COORDINATOR / "study"
    text = text_of(net.folder / COORDINATOR / "heart.toml")
    paths = re.sub(r'(\w+) = ""', rf'\1 = "{net.folder}/processed.\1.data"', text)
    (tmp_path / "here.toml").write_text(paths)
    here = silomark.train(tmp_path / "here.toml", tmp_path / "run", key=key_of(study))
    there = json.loads(text_of(study / "report.json"))
    assert (there["accuracy"], there["wdr"], there["notes"]) == (here.accuracy, None, [])
    for site in HEART_SITES:
        copy = net.folder / site / "site/model.safetensors"
        assert largest_gap(copy, copy_of(tmp_path / "run", site)) < 1e-6
        assert [found.recipient for found in silomark.trace(copy, key_of(study)).accused] == [site]


def test_the_coordinator_never_holds_a_sites_secret_or_a_model(net, run):
    keys = [path.read_bytes() for path in net.folder.glob("*/site/flare/*/*/*/startup/client.key")]
    assert len(keys) == 4
    for secret in [*keys, *map(str.encode, run.secrets), *map(bytes.fromhex, run.secrets)]:
        assert secret not in run.held
    assert b"silomark checkpoint 1" in run.held
    study = net.folder / COORDINATOR / "study"
    assert [path.name for path in study.rglob("*.safetensors")] == ["start.safetensors"]
    assert not any(Vault(net.folder / site / "site/site.key").keys for site in HEART_SITES)
    assert not any(net.processes(party) for party in net.spaces)


def test_a_strangers_certificate_is_refused(run):
    assert run.strangers == ["let in\n", "dropped\n"]


def test_status_and_the_record_of_what_was_sent(net, run):
    assert run.status["running"]
    assert [site for site, here in run.status["sites"].items() if here] == [
        *("cleveland", "switzerland")
    ]
    assert "Finished" in cli("site", "status", net.folder / "va/site").stdout
    sent = list(map(json.loads, text_of(net.folder / "va/site/sent.jsonl").splitlines()))
    assert sum(entry["other_bytes"] > 70_000 for entry in sent) >= 20
    assert sent[-1]["asked"] == "Close"


def test_flare_takes_no_code_and_sends_no_log(net, run):
    (local,) = net.folder.glob("va/site/flare/*/*/*/local")
    resources = json.loads(text_of(local / "resources.json"))
    assert resources["class_allow_list"] == ["silomark.engines.flare.relay.RelayExecutor"]
    assert resources["allow_log_streaming"] is False
    (rights,) = json.loads(text_of(local / "authorization.json"))["permissions"].values()
    assert {rights[name] for name in ("byoc", "shell_commands", "operate")} == {"none"}


def test_a_swapped_roster_key_is_refused(net, tmp_path):
    approval, start = Approval.open(net.folder / "va/va.approval")
    real, forged = approval.charter.roster, tmp_path / "forged"
    members = real.members | {"va": Vault().identity.public}
    roster = Roster(terms=real.terms, members=members, number=2)
    signer = Vault(net.folder / COORDINATOR / "study/coordinator/identity.key").identity
    for identity, site, cause in (
        (signer, "va", "own keys"),
        (signer, "cleveland", "do not go on"),
        (Vault().identity, "cleveland", "signature"),
    ):
        signature = identity.sign(Charter.statement(roster))
        charter = Charter(terms=approval.charter.terms, roster=roster, signature=signature)
        Approval(charter=charter, certificate=approval.certificate).write(forged, start)
        with pytest.raises(ProtocolError, match=cause):
            silomark.accept_study(net.folder / site / "site", forged, fingerprint=net.fingerprint)


def test_removing_a_site_needs_a_new_roster_and_the_old_one_cannot_return(net, run):
    (printed,) = net.run([COORDINATOR], "silomark coordinator remove study va")
    fingerprint = re.search(r"Fingerprint: (\S+)", printed)[1]
    assert fingerprint != net.fingerprint
    new = "silomark site accept site ../coordinator/study/approvals/$NAME.approval --fingerprint "
    net.run(["cleveland"], new + fingerprint.upper())
    with pytest.raises(ProtocolError, match="newer roster"):
        silomark.accept_study(
            net.folder / "cleveland/site", net.folder / "cleveland/cleveland.approval"
        )
    with pytest.raises(StudyError, match="a sum needs 3"):
        silomark.remove_site(net.folder / COORDINATOR / "study", "hungarian")
