"""Fuzzes one parser with atheris, which must be installed. Each new failure is saved and passed."""

import argparse
import hashlib
import sys
import tempfile
import traceback
from pathlib import Path

import atheris

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
with atheris.instrument_imports(include=["silomark"]):
    from fuzzing import Targets


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("target", choices=["messages", "keys", "checkpoints", "ledgers", "suspects"])
parser.add_argument("--seconds", type=int, default=600)
parser.add_argument("--out", type=Path, default=Path("tests/fixtures/fuzzed"))
options = parser.parse_args()
folder, places = Path(tempfile.mkdtemp()), set()
targets, corpus = Targets(folder), folder / "corpus"
for directory in (corpus, options.out):
    directory.mkdir(parents=True, exist_ok=True)
for number, seed in enumerate(targets.seeds(options.target)):
    (corpus / str(number)).write_bytes(seed)


def attempt(data):
    try:
        targets.run(options.target, data)
    except Exception as error:
        ours = [f for f in traceback.extract_tb(error.__traceback__) if "silomark" in f.filename]
        if (place := f"{type(error).__name__} at {ours[-1:]}") not in places:
            places.add(place)
            name = f"{options.target}-{hashlib.sha256(data).hexdigest()[:8]}"
            (options.out / name).write_bytes(data)
            print("FAILURE", name, place, repr(error)[:200], flush=True)


caps = f"-max_total_time={options.seconds}", "-timeout=20", "-rss_limit_mb=3000"
saving = f"-artifact_prefix={options.out}/{options.target}-"
atheris.Setup([sys.argv[0], str(corpus), *caps, saving, "-print_final_stats=1"], attempt)
atheris.Fuzz()
