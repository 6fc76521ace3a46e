"""`scan` on clean and on planted models, `drill` on a table and on images, and their speed."""

import argparse
import gzip
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from studies import command, deal, heart_study, idx_arrays, run, scratch, study

import silomark
from silomark.models.weights import read_model, write_model

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("images", type=Path, help="an IDX file")
parser.add_argument("heart", type=Path, help="holds the four processed.*.data files")
parser.add_argument("models", type=Path, nargs="*", help="public safetensors files")
options = parser.parse_args()
x, y = (part[:6000] for part in idx_arrays(options.images))
text = b"".join(path.read_bytes() for path in sorted(options.heart.glob("*.data")))
payloads = {"table": text, "images": x.tobytes(), "floats": x[:20].astype("f4").tobytes()}


def planted(weights, payload, bits, random):
    """In a random stretch of 4,096 weights."""
    name = random.choice([n for n, w in weights.items() if w.size > 8192 and w.dtype == "f4"])
    words = weights[name].copy().view(np.uint32)
    start = random.integers(words.size - 4096)
    stream = np.unpackbits(np.frombuffer(payload, np.uint8, 512 * bits)).reshape(-1, bits)
    span = words.reshape(-1)[start : start + 4096]
    span[:] = span >> bits << bits | stream @ 2 ** np.arange(bits)[::-1]
    return {name: words.view(np.float32)}


with scratch() as folder:
    sites, clean = deal(folder / "sites", x[:900], y[:900], 3), list(options.models)
    for mode in ("masked", "shares", "ckks", "plain"):
        for kind in ("mlp", "cnn"):
            settings = {"model": {"kind": kind}, "aggregation": {"mode": mode}}
            clean.append(run(folder / mode / kind, sites, training={"rounds": 4}, **settings)[1])
    alarms = {str(path): found for path in clean if (found := silomark.scan(path).findings)}
    print(f"{len(clean)} clean models, alarms: {alarms}", flush=True)
    random, hosts = (
        np.random.default_rng(0),
        [read_model(path)[0] for path in clean[:1] + clean[-3:]],
    )
    for name, payload in (payloads | {"compressed": gzip.compress(x[:99].tobytes())}).items():
        cases = [planted(w, payload, bits, random) for w in hosts for bits in (1, 2, 4, 8, 16)]
        print(
            name, sum(bool(silomark.scan(c).findings) for c in cases), "of", len(cases), flush=True
        )

    studies = {
        "digits": study(deal(folder / "digits", *load_digits(return_X_y=True), 5)),
        "heart": heart_study(options.heart, folder),
        "images": study(
            deal(folder / "images", x, y, 5), model={"kind": "mlp"}, training={"rounds": 10}
        ),
    }
    for title, planned in studies.items():
        report = silomark.drill(planned, folder / f"drill-{title}")
        print(f"{title}: clean {report.clean:.3f}")
        for name, one in report.channels.items():
            cells = (
                f"{n} {o.recovered:.2f} at {o.quality:.3f}"
                for n, o in (one.defences | one.averaging).items()
            )
            print(
                f"  {name} ({one.chance:.2f}, scan {one.found_by_scan}):",
                "; ".join(cells),
                flush=True,
            )

    random = np.random.default_rng(1)
    large = {f"w{n}": random.standard_normal((2500, 4000), np.float32) / 50 for n in range(10)}
    write_model(folder / "large", large, {})
    print("scan", command("scan", folder / "large"))
    print("sanitize", command("sanitize", folder / "large", "--out", folder / "out"))
