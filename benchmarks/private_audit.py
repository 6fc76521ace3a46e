"""Lower bounds on epsilon from canaries, where 1 is claimed: as built, and with shrunk noise."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
from canaries import audits, lower_bound, shrunk_noise

for name, release in audits().items():
    honest = lower_bound(release, 1500)
    with shrunk_noise():
        print(f"{name}: {honest:.2f}, and {lower_bound(release, 300):.2f} shrunk", flush=True)
