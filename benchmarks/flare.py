"""ResNet-18 at three sites on real FLARE processes, each party in a network namespace.

Rounds are timed on one machine without FLARE, on FLARE, and in FLARE's own homomorphic FedAvg
job, all with the same local training. Needs the right to make network namespaces.
"""

import argparse
import json
import os
import re
import sys
import time
from datetime import datetime
from pathlib import Path

import numpy as np
import psutil
from studies import deal, scratch

import silomark

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests"))
from namespaces import COORDINATOR, HOST, network, until  # noqa: E402

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--sides", nargs="+", default=["local", "masked", "ckks", "theirs"])
parser.add_argument("--images", type=int, default=2000, help="at each site")
parser.add_argument("--rounds", type=int, default=10)
options = parser.parse_args()
SITES = ["site-0", "site-1", "site-2"]
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
os.environ["OMP_NUM_THREADS"] = "1"


def write_study(folder, mode):
    random = np.random.default_rng(0)
    x = random.integers(256, size=(3 * options.images, 3, 32, 32), dtype=np.uint8)
    paths = deal(folder, x, np.arange(len(x)) % 10, len(SITES))
    (folder / "study.toml").write_text(
        'owner = "Benchmark"\n'
        + "".join(f'sites.{site} = "{path.name}"\n' for site, path in paths.items())
        + f'model.kind = "resnet18"\naggregation.mode = "{mode}"\n'
        + f"training = {{ rounds = {options.rounds}, compare_alone = false, workers = 3 }}\n"
    )


def local(folder):
    write_study(folder, "masked")
    ticks = []
    silomark.train(
        folder / "study.toml", folder / "run", on_round=lambda *_: ticks.append(time.monotonic())
    )
    return ticks[1:], []


def gigabytes(net, party):
    sizes = (psutil.Process(pid).memory_full_info().pss for pid in net.processes(party))
    return round(sum(sizes) / 1e9, 2)


def ours(folder, mode):
    write_study(folder, mode)
    with network(folder, SITES) as net:
        net.run([COORDINATOR], "silomark coordinator open ../study.toml --host $HOST --out s")
        joining = "../coordinator/s/invitation.json --name $NAME --data ../$NAME.npz --out s"
        net.run(SITES, f"silomark site join {joining}")
        (issued,) = net.run([COORDINATOR], "silomark coordinator approve s ../*/s/*.request --json")
        accepting = (
            f"../*/s/approvals/$NAME.approval --fingerprint {json.loads(issued)['fingerprint']}"
        )
        net.run(SITES, f"silomark site accept s {accepting}")
        for site in SITES:
            net.start(site, "silomark site start s")
        coordinator = net.start(COORDINATOR, "silomark coordinator start s")
        ticks, memory = [], []
        for number in range(1, options.rounds + 1):
            until(lambda n=number: f"Round {n} " in net.printed(COORDINATOR), 3600, pause=0.05)
            ticks.append(time.monotonic())
            memory.append((gigabytes(net, COORDINATOR), gigabytes(net, SITES[0])))
        assert coordinator.wait() == 0
    key = folder / COORDINATOR / "s/coordinator/owner.key"
    (found,) = silomark.trace(folder / "site-1/s/model.safetensors", key).accused
    assert found.recipient == "site-1"
    return ticks, memory


def theirs(folder):
    write_study(folder, "plain")
    with network(folder, SITES) as net:
        script, kits = HERE / "flare_peer.py", "../coordinator/workspace/peer/prod_00"
        net.run([COORDINATOR], f"python {script} provision $HOST {' '.join(SITES)}")
        net.start(COORDINATOR, f"bash {kits}/{HOST}/startup/sub_start.sh --once > server.log 2>&1")
        for site in SITES:
            net.start(site, f"bash {kits}/$NAME/startup/sub_start.sh --once")
        job = net.start(COORDINATOR, f"python {script} submit {options.rounds} {folder}")
        job.wait()
        log = (folder / COORDINATOR / "server.log").read_text()
    ends = re.findall(r"^(\S+ \S+) .*Round \d+ finished", log, re.M)
    assert len(ends) == options.rounds, log[-3000:]
    return [datetime.fromisoformat(end).timestamp() for end in ends], []


for side in options.sides:
    with scratch() as folder:
        run = {"local": local, "theirs": theirs}.get(side)
        ticks, memory = run(folder) if run else ours(folder, side)
    print(f"{side}: {np.diff(ticks).mean():.2f} s a round after the first", flush=True)
    if memory:
        print("  GB after each round, at the coordinator and at a site:", *memory, flush=True)
