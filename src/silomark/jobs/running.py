"""Runs a whole study on this machine."""

import hashlib
import mmap
import tempfile
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from itertools import accumulate
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import Dataset

from silomark.engines.local import local_engine
from silomark.errors import FileError, OwnerKeyError, StudyError
from silomark.federation.checkpoint import Progress
from silomark.federation.coordinator import Coordinator
from silomark.federation.site import Site, copied
from silomark.federation.vault import Vault, roster_of
from silomark.files import StrPath, explained, write_atomic
from silomark.jobs.accounts import add_triggers, check_budgets, learners_of, ledger_of, open_account
from silomark.jobs.preparing import Prepared, prepare_module, prepare_study
from silomark.jobs.rehearsing import (
    choose_workers,
    is_brief,
    one_thread,
    serial_seconds,
)
from silomark.jobs.run_folder import RunFolder
from silomark.jobs.site_outputs import SiteOutputs
from silomark.jobs.summarising import read_report, summarise, write_report
from silomark.models.weights import Weights, read_model, to_state_dict, write_model
from silomark.report.results import RunReport, SiteReport
from silomark.study.loading import parse_study
from silomark.study.settings import Study
from silomark.training.learner import Learner
from silomark.watermark.key import OwnerKey
from silomark.watermark.key_file import as_key, load_key, save_key
from silomark.watermark.verdict import judge

OnRound = Callable[[int, int], None]
"""Called with the rounds done and the rounds in all."""

_MOST_VALUES_IN_MEMORY = 1 << 28


def train(
    study: Study | StrPath,
    out: StrPath,
    *,
    resume: bool = False,
    force: bool = False,
    key: OwnerKey | StrPath | None = None,
    on_round: OnRound | None = None,
) -> RunReport:
    """Run a study into the folder `out`.

    `key` repeats a study under the key of an earlier run; otherwise a fresh one is made.
    """
    return _run(lambda: prepare_study(study), out, resume, force, key, on_round)


def train_module(
    model: nn.Module,
    datasets: Mapping[str, Dataset[Any]],
    out: StrPath,
    *,
    owner: str,
    seed: int = 0,
    settings: Mapping[str, Mapping[str, Any]] | None = None,
    resume: bool = False,
    force: bool = False,
    key: OwnerKey | StrPath | None = None,
    on_round: OnRound | None = None,
) -> RunReport:
    """Train a copy of `model` on one dataset of (input, label) pairs a site.

    `settings` holds the study file's sections, such as `{"training": {"rounds": 5}}`.
    """
    sites = dict.fromkeys(datasets, "")
    study = parse_study({**(settings or {}), "owner": owner, "seed": seed, "sites": sites})
    return _run(lambda: prepare_module(study, model, datasets), out, resume, force, key, on_round)


def _run(
    prepare: Callable[[], Prepared],
    out: StrPath,
    resume: bool,
    force: bool,
    given_key: OwnerKey | StrPath | None,
    on_round: OnRound | None,
) -> RunReport:
    began, folder = perf_counter(), RunFolder(Path(out).absolute())
    if resume and force:
        raise StudyError("--resume carries on and --force starts again. Pass one of them.")
    if not (resume or force):
        folder.refuse_used()
    # Everything that can be refused is refused before the folder is touched.
    prepared = prepare()
    seconds, learners = serial_seconds(prepared), learners_of(prepared)
    if force or not folder.report.exists():
        check_budgets(prepared, learners, {} if force else _earlier_runs(folder, prepared.study))
    key = prepared.new_key()
    if given_key is not None:
        key = _fitting(as_key(given_key), key)
    with folder.locked():
        if force:
            folder.clear()
        elif not resume:
            folder.refuse_used()
        folder.pin_inputs(_input_digests(prepared))
        if not folder.report.exists():
            key = settle_start_and_key(folder, prepared, key)
            progress = _federate(folder, prepared, learners, key, seconds, on_round)
            first = next(iter(prepared.study.sites))
            copy, own = read_model(folder.model(first))[0], folder.site(first) / "report.json"
            prepared.warnings += SiteReport.model_validate_json(own.read_bytes()).warnings
            verdict = judge(copy, key) if key else None
            write_report(
                folder, summarise(prepared, key, progress, perf_counter() - began, verdict)
            )
        folder.forget_secrets()
        return read_report(folder)


def _earlier_runs(folder: RunFolder, study: Study) -> dict[str, Vault]:
    paths = {site: folder.site_key(site) for site in study.sites}
    return {site: Vault(path) for site, path in paths.items() if path.exists()}


def _fitting(given: OwnerKey, fresh: OwnerKey | None) -> OwnerKey:
    free = {"seeds", "study", "recipients"}
    if fresh is None or given.model_dump(exclude=free) != fresh.model_dump(exclude=free):
        raise OwnerKeyError(
            "The key was made for another owner, starting model or watermark. Leave it out, and "
            "the run makes its own."
        )
    return given.model_copy(update={"recipients": ()})


def _input_digests(prepared: Prepared) -> dict[str, str]:
    shared = prepared.study.digest() + prepared.schema.model_dump_json(exclude_defaults=True)
    shared += "\n".join(prepared.study.sites)
    return {
        site: hashlib.sha256((shared + holding.digest()).encode()).hexdigest()
        for site, holding in prepared.holdings.items()
    }


def settle_start_and_key(
    folder: RunFolder, prepared: Prepared, key: OwnerKey | None
) -> OwnerKey | None:
    """Save the starting model and the key, or take up those of the run being resumed."""
    if folder.checkpoint.exists() and key is not None and not folder.key.exists():
        raise FileError(f"{folder.key} is gone. Restore it, or start again with --force.")
    if folder.key.exists() or folder.checkpoint.exists():
        stored = read_model(folder.start)[0]
        if {n: a.shape for n, a in stored.items()} != {
            n: a.shape for n, a in prepared.start.items()
        }:
            raise FileError(f"The model has changed since the run in {folder.root} began.")
        prepared.start.update(stored)
        prepared.model.load_state_dict(to_state_dict(stored))
        key = key and load_key(folder.key)
    else:
        write_model(folder.start, prepared.start, prepared.card().metadata())
        if key is not None:
            save_key(key, folder.key)
    if key is not None:
        write_atomic(folder.commitment, key.commitment_text().encode())
    return key


def _federate(
    folder: RunFolder,
    prepared: Prepared,
    learners: dict[str, Learner],
    key: OwnerKey | None,
    seconds: float,
    on_round: OnRound | None,
) -> Progress:
    study, keep = prepared.study, SiteOutputs(folder.site, prepared.kind, prepared.start)
    vaults = {site: Vault(folder.site_key(site)) for site in study.sites}
    plan = prepared.plan(roster_of(study.digest(), vaults))
    for site, learner in learners.items():
        open_account(learner, ledger_of(prepared, site), vaults[site], folder.site(site))
        add_triggers(prepared, learner, folder.site(site))
    hold = copied if len(study.sites) * plan.layout.size <= _MOST_VALUES_IN_MEMORY else _spilled
    largest_first = sorted(study.sites, key=lambda site: -len(prepared.holdings[site].train))
    sites = {
        site: Site(plan, vaults[site], learners[site], prepared.start, keep, hold)
        for site in largest_first
    }
    workers = choose_workers(study, seconds)

    def report_round(progress: Progress) -> None:
        if on_round is not None:
            on_round(progress.rounds_done, study.training.rounds)

    # Threads only slow small tensors down, and would compete with the workers.
    threads = one_thread() if workers > 1 or is_brief(seconds) else nullcontext()
    with local_engine(sites, workers) as transport, threads:
        return Coordinator(plan, prepared.start, key, transport, folder.duties()).run(report_round)


def _spilled(weights: Weights) -> Weights:
    """A copy in a nameless file, for a machine that holds many sites' updates at once."""
    with explained("write to", Path(tempfile.gettempdir())), tempfile.TemporaryFile() as file:
        file.writelines(array.tobytes() for array in weights.values())
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    starts = accumulate((array.nbytes for array in weights.values()), initial=0)
    return {
        name: np.ndarray(array.shape, array.dtype, mapped, start)
        for (name, array), start in zip(weights.items(), starts, strict=False)
    }
