"""The whole story on scikit-learn's digits (Alpaydin and Kaynak, UCI repository, CC BY 4.0)."""

import tempfile
from pathlib import Path

from sklearn.datasets import load_digits

from silomark.files import StrPath, refuse_existing, write_atomic
from silomark.jobs.judging import trace, verify
from silomark.jobs.run_folder import RunFolder
from silomark.jobs.running import OnRound, train
from silomark.jobs.summarising import write_report
from silomark.report.results import RunReport
from silomark.study.loading import parse_study
from silomark.study.settings import Study
from silomark.study.writing import study_text

_SITES = ("north", "east", "south", "west", "centre")
_SETTINGS = {
    "owner": "Demo consortium",
    "sites": {site: f"data/{site}.csv" for site in _SITES},
    "model": {"kind": "mlp", "hidden": [256, 128]},
    "training": {"local_epochs": 2},
    "aggregation": {"mode": "ckks"},
}
_CONTROL = {"aggregation": {"mode": "plain"}, "watermark": {"enabled": False}}


def demo(out: StrPath, *, force: bool = False, on_round: OnRound | None = None) -> RunReport:
    """Train five sites under CKKS, prove the mark, and clear a model trained without it."""
    folder = RunFolder(Path(out))
    digits = load_digits(as_frame=True).frame.astype(int).rename(columns={"target": "digit"})
    features = dict.fromkeys(digits.columns[:-1], "number")
    settings = {**_SETTINGS, "data": {"label": "digit", "features": features}}
    study = Study.model_validate(settings)
    files = {
        folder.root / path: digits[number :: len(_SITES)].to_csv(index=False)
        for number, path in enumerate(study.sites.values())
    }
    study_path, innocent = folder.root / "study.toml", folder.root / "innocent.safetensors"
    files[study_path] = study_text(study, {})
    for path in (*files, innocent):
        refuse_existing(path, force=force)
    if not force:
        folder.refuse_used()
    for path, text in files.items():
        write_atomic(path, text.encode())
    report = train(study_path, folder.root, force=force, on_round=on_round)

    # The hardest innocent model to clear: the same data, start and training, without the key.
    with tempfile.TemporaryDirectory() as scratch:
        train(parse_study(settings | _CONTROL, folder=folder.root), scratch)
        write_atomic(innocent, RunFolder(Path(scratch)).model(_SITES[0]).read_bytes())
    report.accused = list(trace(folder.model(_SITES[0]), folder.key).accused)
    report.innocent = verify(innocent, folder.key)
    write_report(folder, report)
    return report
