"""Naming leakers among many sites, and how long verifying and tracing take."""

import argparse
from pathlib import Path

import numpy as np
from studies import command, deal, idx_arrays, run, scratch

import silomark
from silomark.models.weights import read_model, write_model
from silomark.models.zoo import ResNet18
from silomark.watermark.fingerprints import Fingerprints
from silomark.watermark.key import Recipient

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("part", choices=["leakers", "speed"])
parser.add_argument("images", type=Path, nargs="?", help="an IDX file, for the leakers")
options = parser.parse_args()


def leakers(folder):
    x, y = (array[:10_000] for array in idx_arrays(options.images))
    for sites, fraction, guilty in ((100, 0.2, [37]), (10, 1.0, [1, 4, 7])):
        out = folder / str(sites)
        run(out, deal(folder, x, y, sites), model={"kind": "mlp"}, training={"fraction": fraction})
        copies = [read_model(out / f"sites/site-{n}/model.safetensors")[0] for n in guilty]
        mean = {name: np.mean([copy[name] for copy in copies], axis=0) for name in copies[0]}
        found = silomark.trace(mean, out / "coordinator/owner.key").accused
        print(f"{guilty} among {sites}:", {e.recipient: round(e.score) for e in found}, flush=True)


def speed(folder):
    random, big = np.random.default_rng(0), folder / "big.safetensors"
    layers = {f"layer{n}": random.standard_normal((2000, 2000), np.float32) for n in range(25)}
    silomark.mark(layers, folder / "big.key", big)
    took = command("verify", big, "--key", folder / "big.key")
    print(f"verify, 100 million weights in {big.stat().st_size / 1e9:.2f} GB: {took}")

    start, leak = read_model(ResNet18(3, 10))[0], folder / "leak"
    silomark.mark(start, folder / "key", leak, recipient="customer-0")
    write_model(folder / "original", start, {})
    key = silomark.load_key(folder / "key")
    customers = [Recipient(name=f"customer-{number}") for number in range(100)]
    silomark.save_key(key.remembering(customers), folder / "customers.key")
    words = "trace", leak, "--key", folder / "customers.key"
    print("trace, ResNet-18, 100 recipients:", command(*words))
    print("  with the reference:", command(*words, "--reference", folder / "original"))
    for count in (5, 100):
        sites = [Recipient(name=f"site-{n}", copies="1" * 20, rows=1) for n in range(count)]
        silomark.save_key(key.remembering(sites), folder / "sites.key", force=True)
        copy = {name: array.copy() for name, array in start.items()}
        write_model(leak, Fingerprints(key, 20).add_to(copy, "site-3", 20, 1.0), {})
        print(
            f"trace, {count} sites, 20 rounds:",
            command("trace", leak, "--key", folder / "sites.key"),
        )


with scratch() as scratch_folder:
    {"leakers": leakers, "speed": speed}[options.part](scratch_folder)
