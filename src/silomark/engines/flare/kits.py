"""FLARE's own provisioning: certificates, and a locked-down startup kit for each party."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from silomark.errors import NetworkError, require_extra
from silomark.files import explained, write_atomic

MAX_SITES = 100
ADMIN = "coordinator@silomark.invalid"
CONTROLLER = "silomark.engines.flare.relay.RelayController"
EXECUTOR = "silomark.engines.flare.relay.RelayExecutor"
GREETING = "greeting"

_PROJECT = "silomark"
_NOTHING_ELSE = dict.fromkeys(("byoc", "shell_commands", "operate", "download_job"), "none")
_RIGHTS = {"submit_job": "any", "manage_job": "any", "view": "any"} | _NOTHING_ELSE


def require_flare() -> None:
    if os.name != "posix":
        raise NetworkError("NVIDIA FLARE runs on Linux and macOS. On Windows, use WSL.")
    require_extra("nvflare", "flare")


def _write_json(path: Path, content: Any) -> Path:
    write_atomic(path, json.dumps(content, indent=1).encode())
    return path


@dataclass(frozen=True)
class Kits:
    """One party's FLARE folder. A site's rows and silomark's keys lie outside it."""

    root: Path

    def workspace(self, name: str) -> Path:
        return self.root / _PROJECT / "prod_00" / name

    def _nvflare(self, *words: object) -> dict[str, Any]:
        require_flare()
        done = subprocess.run(
            [sys.executable, "-m", "nvflare.cli", "--format", "json", *map(str, words)],
            capture_output=True,
            text=True,
            env=os.environ | {"HOME": str(self.root)},  # Where it keeps its audit records.
            check=False,
        )
        try:
            answer = json.loads(done.stdout.splitlines()[-1])
        except (IndexError, ValueError):
            answer = {"message": done.stderr[-500:]}
        if done.returncode or "data" not in answer:
            raise NetworkError(f"FLARE's provisioning failed: {answer.get('message')}")
        return dict(answer["data"])

    def found(self, host: str, port: int) -> str:
        """Make the authority, the server's kit and the admin's. Returns the root's fingerprint."""
        ports = {"fed_learn_port": port, "admin_port": port}
        profile = {"name": _PROJECT, "scheme": "tcp", "connection_security": "mtls"}
        path = _write_json(self.root / "profile.yml", profile | {"server": {"host": host, **ports}})
        made = self._nvflare("cert", "init", "--profile", path, "-o", self.root / "ca")
        authority = str(made["rootca_fingerprint_sha256"])
        server = {"type": "server", "host_names": ["localhost"], **ports}
        for name, facts in ((host, server), (ADMIN, {"type": "admin", "role": "lead"})):
            signed = self._approve(self._request(name, facts))[1]
            self.package(name, signed, authority)
        # The admin is this machine, which may not be able to reach its own public address.
        settings = self.workspace(ADMIN) / "startup" / "fed_admin.json"
        admin = json.loads(settings.read_bytes())
        admin["admin"]["host"] = "localhost"
        _write_json(settings, admin)
        return authority

    def _request(self, name: str, facts: dict[str, Any]) -> bytes:
        participant = {"name": _PROJECT, "participants": [{"name": name, "org": _PROJECT, **facts}]}
        folder = self.root / "requests" / name
        definition = _write_json(self.root / "participant.yml", participant)
        made = self._nvflare("cert", "request", "-p", definition, "--out", folder, "--force")
        return Path(made["request_zip"]).read_bytes()

    def request_site(self, name: str) -> bytes:
        """The private key stays in this folder."""
        return self._request(name, {"type": "client"})

    def _approve(self, request: bytes) -> tuple[dict[str, Any], bytes]:
        with tempfile.TemporaryDirectory(dir=self.root) as scratch:
            asked, signed = Path(scratch, "site.request.zip"), Path(scratch, "site.signed.zip")
            write_atomic(asked, request)
            authority = "-c", self.root / "ca", "--profile", self.root / "profile.yml"
            facts = self._nvflare("cert", "approve", asked, *authority, "--out", signed)
            return facts, signed.read_bytes()

    def approve_site(self, name: str, request: bytes) -> bytes:
        facts, signed = self._approve(request)
        if (facts["kind"], facts["name"]) != ("site", name):
            raise NetworkError(
                "A request asks for a certificate that is not its own site's. Have it made again "
                "with: silomark site join"
            )
        return signed

    def package(self, name: str, signed: bytes, authority: str) -> None:
        path = self.root / "approved.signed.zip"
        write_atomic(path, signed)
        where = "--request-dir", self.root / "requests" / name, "-w", self.root
        self._nvflare("package", path, *where, "--fingerprint", authority, "--force")

    def lock_down(self, name: str, *, is_server: bool) -> Path:
        """Allow the relay and nothing else, and forget old jobs. Returns the workspace."""
        workspace = self.workspace(name)
        local, state = workspace / "local", workspace / "state"
        with explained("read", local):
            resources = json.loads((local / "resources.json.default").read_bytes())
        for leftover in (state, *workspace.glob("*-*-*-*-*")):
            shutil.rmtree(leftover, ignore_errors=True)
        components = {
            component["id"]: component
            for component in resources["components"]
            if component["id"] not in ("site_log_streamer", "log_receiver")
        }
        if is_server:
            resources["servers"][0] |= {"heart_beat_timeout": 30, "max_num_clients": 2 * MAX_SITES}
            resources["snapshot_persistor"]["args"]["storage"]["args"]["root_dir"] = str(state)
            components["job_manager"]["args"]["uri_root"] = str(state / "jobs")
            # A job that cannot start at once is given up, and submitted afresh.
            components["job_scheduler"]["args"] = {
                "max_jobs": 4 * MAX_SITES,
                "max_schedule_count": 1,
                "min_schedule_interval": 1,
            }
        resources |= {
            "class_allow_list": [CONTROLLER if is_server else EXECUTOR],
            "allow_log_streaming": False,
            "components": list(components.values()),
        }
        _write_json(local / "resources.json", resources)
        rights = {"format_version": "1.0", "permissions": {"lead": _RIGHTS}}
        _write_json(local / "authorization.json", rights)
        return workspace


def write_job(folder: Path, site: str) -> Path:
    """A job for one site. It holds no code, and no setting that the site would have to trust."""
    meta = {"name": site, "deploy_map": {"app": ["server", site]}, "min_clients": 1}
    workflow = {"id": "relay", "path": CONTROLLER, "args": {"site": site}}
    executor = {"tasks": [GREETING], "executor": {"path": EXECUTOR, "args": {}}}
    _write_json(folder / "meta.json", meta | {"resource_spec": {}, "mandatory_clients": [site]})
    for party, parts in (
        ("server", {"workflows": [workflow]}),
        ("client", {"executors": [executor]}),
    ):
        config = {"format_version": 2, "components": [], **parts}
        _write_json(folder / "app" / "config" / f"config_fed_{party}.json", config)
    return folder
