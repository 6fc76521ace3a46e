"""A network namespace for each party, joined by veth. Nothing in them can reach anything else."""

import os
import secrets
import shutil
import signal
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress

HOST = "10.77.0.1"
COORDINATOR = "coordinator"


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


def why_not():
    """What stands in the way of making namespaces here, if anything."""
    if not shutil.which("ip"):
        return "needs the command ip, from iproute2"
    name = f"silomark-{secrets.token_hex(4)}"
    if subprocess.run(["ip", "netns", "add", name], capture_output=True).returncode:
        return "needs the right to make network namespaces"
    ip("netns", "delete", name)
    return None


class Network:
    def __init__(self, folder, sites, cleanup):
        self.folder, self._cleanup, tag = folder, cleanup, secrets.token_hex(4)
        self.spaces = {party: f"silomark-{tag}-{party}" for party in (COORDINATOR, *sites)}
        for party, space in self.spaces.items():
            (folder / party).mkdir(exist_ok=True)
            ip("netns", "add", space)
            cleanup.callback(ip, "netns", "delete", space)
            cleanup.callback(self._end_all, party)
            ip("-n", space, "link", "set", "lo", "up")
        hub = self.spaces[COORDINATOR]
        ip("-n", hub, "address", "add", f"{HOST}/32", "dev", "lo")
        self._links = {site: f"veth{number}" for number, site in enumerate(sites, 1)}
        for number, (site, link) in enumerate(self._links.items(), 1):
            space = self.spaces[site]
            ip("-n", hub, "link", "add", link, "type", "veth", "peer", "eth0", "netns", space)
            for where, device, end in ((hub, link, 1), (space, "eth0", 2)):
                ip("-n", where, "address", "add", f"10.77.{number}.{end}/24", "dev", device)
                ip("-n", where, "link", "set", device, "up")
            ip("-n", space, "route", "add", HOST, "via", f"10.77.{number}.1")

    def plug(self, site, state):
        ip("-n", self.spaces[COORDINATOR], "link", "set", self._links[site], state)

    def throttle(self, site, rate):
        shape = "root", "tbf", "rate", rate, "burst", "8kb", "latency", "9s"
        words = "tc", "-n", self.spaces[site], "qdisc", "replace", "dev", "eth0", *shape
        subprocess.run(words, capture_output=True)  # Some kernels cannot, and then it stays fast.

    def start(self, party, line, **variables):
        """Run a shell line in the party's namespace and folder. Its output goes to `printed`."""
        with (self.folder / party / "printed").open("w") as output:
            process = subprocess.Popen(
                ["ip", "netns", "exec", self.spaces[party], "sh", "-c", f"exec {line}"],
                cwd=self.folder / party,
                env=os.environ | {"HOST": HOST, "NAME": party} | variables,
                stdout=output,
                stderr=output,
            )
        self._cleanup.callback(process.wait)
        self._cleanup.callback(process.kill)
        return process

    def _end_all(self, party):
        """Whatever runs in this namespace of ours was started from here."""
        for process in self.processes(party):
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)

    def run(self, parties, line, code=0, **variables):
        """Run the line at these parties at once, and return what each printed."""
        processes = {party: self.start(party, line, **variables) for party in parties}
        for party, process in processes.items():
            assert process.wait(300) == code, self.printed(party)
        return list(map(self.printed, parties))

    def printed(self, party):
        return (self.folder / party / "printed").read_text()

    def processes(self, party):
        found = subprocess.check_output(["ip", "netns", "pids", self.spaces[party]])
        return list(map(int, found.split()))


@contextmanager
def network(folder, sites):
    with ExitStack() as cleanup:
        yield Network(folder, sites, cleanup)


def until(condition, seconds=180, pause=0.003):
    ends = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < ends, "waited in vain"
        time.sleep(pause)
