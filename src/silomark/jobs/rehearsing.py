"""Tries a study's parts briefly, to say what it would send and how long it would take."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from time import perf_counter

import torch
from pydantic import BaseModel
from threadpoolctl import threadpool_limits

from silomark.aggregation.ckks.secret import SiteKey
from silomark.aggregation.ckks.summing import CkksCoordinator
from silomark.aggregation.plain import PlainSite
from silomark.aggregation.sharing.fixed import FixedPoint
from silomark.engines.local import cores
from silomark.errors import ModelError
from silomark.federation.plan import Plan
from silomark.files import StrPath
from silomark.jobs.accounts import check_budgets, learners_of
from silomark.jobs.preparing import Prepared, prepare_study
from silomark.models.weights import Weights
from silomark.report.exposure import PROTECTION, exposure, guarantee
from silomark.study.settings import Study
from silomark.training.loop import choose_device

_WORKER_START_SECONDS = 4.0
# Sealing, summing and opening one value for one site, from benchmarks/round.py.
_SECONDS_A_VALUE = {"masked": 3e-8, "shares": 1e-7, "ckks": 2e-7, "plain": 1e-8}
_SMALL_MODEL = 50_000
_CIPHERTEXT_VALUES = 8192


class DryRun(BaseModel):
    sites: dict[str, int]
    """Each site's training rows."""
    task: str
    model: str
    parameters: int
    leaves_each_site: list[str]
    exposure: dict[str, str]
    bytes_up: int
    bytes_down: int
    seconds: float
    """A rough estimate for this machine."""
    notes: list[str]
    warnings: list[str]


@contextmanager
def one_thread() -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1):
            yield
    finally:
        torch.set_num_threads(before)


def threads_for(parameters: int) -> AbstractContextManager[None]:
    """Threads only slow small tensors down."""
    return one_thread() if parameters < _SMALL_MODEL else nullcontext()


def serial_seconds(prepared: Prepared) -> float:
    """The whole job's time on one core, from a few timed steps on a copy of the model."""
    study, settings = prepared.study, prepared.study.training
    rows = {site: len(holding.train) for site, holding in prepared.holdings.items()}
    largest = max(rows, key=rows.__getitem__)
    batch = -(-rows[largest] // settings.batches(rows[largest]))
    learner = prepared.learner(largest)
    learner.model, learner.holding = copy.deepcopy(learner.model), copy.copy(learner.holding)
    learner.holding.train = learner.holding.train[: 2 * batch]
    brief = settings.model_copy(update={"local_epochs": 1, "batch_size": batch})
    learner.study = study.model_copy(update={"training": brief})
    learner.adopt(learner.statistics())
    learner.load({})
    try:
        with one_thread():
            learner.train(1)  # The first steps pay for imports and allocation.
            began = perf_counter()
            learner.train(1)
    except ValueError as error:
        raise ModelError(f"The model cannot train on batches of {batch}: {error}") from error
    a_row = (perf_counter() - began) / len(learner.holding.train)
    passes = study.sites_per_round / len(rows) + settings.compare_alone
    training = a_row * sum(rows.values()) * settings.local_epochs * passes
    values = (prepared.layout.size + 3 * _CIPHERTEXT_VALUES) * study.sites_per_round
    return settings.rounds * (training + values * _SECONDS_A_VALUE[study.aggregation.mode])


def choose_workers(study: Study, seconds: float) -> int:
    """Processes pay only when the job is longer than their start, and no GPU does the work."""
    if study.training.workers is not None:
        return study.training.workers
    on_gpu = choose_device(study.training.device).type == "cuda"
    return 1 if on_gpu or is_brief(seconds) else min(cores(), len(study.sites))


def is_brief(seconds: float) -> bool:
    return seconds < 3 * _WORKER_START_SECONDS


def _traffic(plan: Plan, start: Weights) -> tuple[int, int]:
    """The bytes that one site sends and receives in a round."""
    settings, sites = plan.study.summing, plan.study.sites_per_round
    counts = plan.test_counts(final=False)
    parts = [(start, plan.layout), counts.part([0] * counts.count)]
    if settings.mode in ("masked", "shares"):
        model, tests = (4 * sum(FixedPoint(layout).lengths) for _, layout in parts)
        relayed = sites - settings.threshold_among(sites) if settings.mode == "shares" else 0
        up = (model + tests) * (1 + relayed)
        return up + 210 * sites + 900, model + (model + tests) * relayed + 720 * sites + 600
    side = SiteKey.generate() if settings.mode == "ckks" else PlainSite()
    download, sealed_counts = (list(side.seal(*part)) for part in parts)
    up = sum(map(len, download + sealed_counts))
    if settings.mode == "ckks":
        total = CkksCoordinator().new_sum(plan.layout)
        total.include(iter(download))
        download = list(total.export())
    return up, sum(map(len, download))


def dry_run(study: Study | StrPath) -> DryRun:
    """Check a study and its data, and say what would leave each site. Writes nothing."""
    prepared = prepare_study(study)
    study, key = prepared.study, prepared.new_key()
    bytes_up, bytes_down = _traffic(prepared.plan(), prepared.start)
    seconds = serial_seconds(prepared)
    workers = choose_workers(study, seconds)
    how = PROTECTION[study.aggregation.mode]
    leaving = [
        "Once, in the clear: its number of training rows.",
        f"Once, {how}: each input's count, sum and sum of squares"
        + (", and its rows in each class." if study.training.class_weights == "balanced" else "."),
        f"Each round, {how}: {prepared.layout.size:,} model values, and counts of test results.",
        "Each round, in the clear: timings"
        + (", and one rounded pilot reading." if key and key.method == "additive" else "."),
        "Each round, in the clear, from one site: the pooled, rounded metrics.",
    ]
    if study.privacy:
        leaving = [
            str(guarantee(study, bool(prepared.schema.data.patient_id))),
            leaving[0],
            f"Once, {how} and with noise: a histogram of each input that has no bounds.",
            f"Each round, {how} and with noise: {prepared.layout.size:,} model values.",
            "Each round, in the clear: any pilot reading, which depends on no row.",
            f"At the end, {how} and with noise: its score on its test rows.",
        ]
    check_budgets(prepared, learners_of(prepared), {})
    return DryRun(
        sites={site: len(holding.train) for site, holding in prepared.holdings.items()},
        task=str(prepared.schema.data.task),
        model=str(prepared.kind),
        parameters=prepared.parameters,
        leaves_each_site=leaving,
        exposure=exposure(
            study.aggregation.mode,
            key.method if key else None,
            study.sites_per_round,
            private=bool(study.privacy),
        ),
        bytes_up=bytes_up,
        bytes_down=bytes_down,
        seconds=round(seconds / workers + _WORKER_START_SECONDS * (1 + (workers > 1))),
        notes=prepared.notes,
        warnings=prepared.warnings,
    )
