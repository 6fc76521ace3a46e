"""The coordinator's peak memory over real rounds of ResNet-18, as the sites grow in number.

Sites run in worker processes, so this process's peak is the coordinator's and the runner's.
"""

import argparse
import resource
import subprocess
import sys

import numpy as np
from studies import deal, run, scratch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sites", type=int, nargs="+")
parser.add_argument("--mode", default="masked")
options = parser.parse_args()

if len(options.sites) > 1:
    for count in options.sites:  # A peak cannot be reset, so each count gets its own process.
        subprocess.run([sys.executable, __file__, str(count), "--mode", options.mode], check=True)
else:
    count, random = options.sites[0], np.random.default_rng(0)
    x = random.integers(256, size=(10 * count, 3, 32, 32), dtype=np.uint8)
    with scratch() as folder:
        sites = deal(folder, x, np.arange(len(x)) % 10, count)
        training = {"rounds": 2, "workers": 2}
        report, _ = run(
            folder / "run",
            sites,
            model={"kind": "resnet18"},
            training=training,
            aggregation={"mode": options.mode},
        )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"{count} sites: {peak / 1e9:.2f} GB at the peak, WDR {report.wdr}")
