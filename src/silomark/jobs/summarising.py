"""Gathers a finished run's results into its report."""

import math
import statistics

from silomark.errors import FileError
from silomark.federation.checkpoint import Progress
from silomark.files import read_bounded, write_atomic
from silomark.jobs.preparing import Prepared
from silomark.jobs.run_folder import RunFolder
from silomark.report.exposure import guarantee
from silomark.report.pages import run_page
from silomark.report.results import RunReport, Traffic
from silomark.watermark.additive import WEAK_SCORE
from silomark.watermark.key import OwnerKey
from silomark.watermark.verdict import Verdict

_MAX_REPORT_BYTES = 1 << 30
_STRENGTHEN = "Raise 'strength' under [watermark], or use a larger model, and train again."


def summarise(
    prepared: Prepared,
    key: OwnerKey | None,
    progress: Progress,
    seconds: float,
    verdict: Verdict | None,
) -> RunReport:
    """Across machines there is no `verdict`: nobody holds both the key and the model."""
    study, last = prepared.study, progress.history[-1]
    traceable = bool(key and study.watermark.fingerprints)
    summing, uploads = progress.costs.of("upload"), sum(progress.uploads.values())
    traffic = _traffic(prepared, progress)
    return RunReport(
        owner=study.owner,
        accuracy=last.metrics.accuracy,
        wdr=verdict.wdr if verdict else None,
        parameters=prepared.parameters,
        bytes_up=summing.bytes_up // uploads,
        bytes_down=progress.download_bytes + summing.bytes_down // uploads,
        epsilon=study.privacy.epsilon if study.privacy else None,
        guarantee=guarantee(study, bool(prepared.schema.data.patient_id)),
        mode=study.aggregation.mode,
        model=prepared.kind or type(prepared.model).__name__,
        task=str(prepared.schema.data.task),
        rounds=study.training.rounds,
        sites={site: progress.rows.get(site, 0) for site in study.sites},
        traffic=traffic,
        sites_per_round=study.sites_per_round,
        metrics=last.metrics,
        method=key.method if key else None,
        commitment=key.commitment if key else None,
        one_machine=len(prepared.holdings) == len(study.sites),
        verdict=verdict,
        fingerprints=traceable,
        history=progress.history,
        costs=progress.costs.root,
        seconds=round(seconds, 2),
        notes=prepared.notes + _absences(progress),
        warnings=prepared.warnings
        + _mark_warnings(last.predicted_score, verdict)
        + [
            f"Site '{site}' sent far more than its rounds call for. Check its log and its code."
            for site, one in traffic.items()
            if one.unusual
        ],
    )


def _traffic(prepared: Prepared, progress: Progress) -> dict[str, Traffic]:
    """A site's data is sized from what the coordinator knows: its rows, at 4 bytes a value."""
    each = {s: sent / (1 + progress.uploads.get(s, 0)) for s, sent in progress.sent.items()}
    usual = statistics.median(each.values())
    # One site also sends the common keys, which under CKKS are large.
    slack = (prepared.study.aggregation.mode == "ckks") * ((64 << 20) + (1 << 20) * len(each))
    return {
        site: Traffic(
            sent=sent,
            data=4 * progress.rows.get(site, 0) * (1 + math.prod(prepared.schema.shape)),
            unusual=each[site] > 2 * usual + 10_000 * len(each) + slack,
        )
        for site, sent in progress.sent.items()
    }


def _absences(progress: Progress) -> list[str]:
    fates = {"skipped": progress.skipped, "short of a site": progress.short}
    return [
        f"Rounds {fate}: {', '.join(map(str, rounds))}." for fate, rounds in fates.items() if rounds
    ]


def _mark_warnings(predicted: float | None, verdict: Verdict | None) -> list[str]:
    if verdict is not None and not verdict.marked:
        return [f"The mark did not take: the final model does not verify. {_STRENGTHEN}"]
    if predicted is not None and predicted < WEAK_SCORE:
        return [
            f"The mark is weak: the pilot predicts a score of {predicted:.0f}, and a dispute "
            f"needs {WEAK_SCORE}. {_STRENGTHEN}"
        ]
    return []


def write_report(folder: RunFolder, report: RunReport) -> None:
    write_atomic(folder.page, run_page(report).encode())
    # Written last: its presence means that the run is complete.
    write_atomic(folder.report, report.model_dump_json(indent=1).encode())


def read_report(folder: RunFolder) -> RunReport:
    content = read_bounded(folder.report, _MAX_REPORT_BYTES, "a report")
    try:
        return RunReport.model_validate_json(content)
    except ValueError:
        raise FileError(f"{folder.report} is not a run's report. Choose another folder.") from None
