"""Plants payloads in a study's model, and measures what each defence leaves of them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel

from silomark.exfiltration.channels import Channel, channels
from silomark.exfiltration.guard import Guard
from silomark.exfiltration.retraining import DEFENCES, strongest_within
from silomark.exfiltration.weight_scan import scan_weights
from silomark.files import StrPath, refuse_report
from silomark.jobs.benches import site_examples, study_bench, study_steps
from silomark.jobs.preparing import prepare_study
from silomark.jobs.rehearsing import threads_for
from silomark.report.pages import write_report_pair
from silomark.study.settings import Study
from silomark.training.bench import Bench, Examples

_ROUNDS = 5


class Outcome(BaseModel):
    recovered: float
    quality: float
    """Accuracy, or R²."""
    setting: str = ""


class ChannelResult(BaseModel):
    capacity_bytes: int
    capacity_rows: float
    """At a byte a value."""
    chance: float
    found_by_scan: bool
    defences: dict[str, Outcome]
    averaging: dict[str, Outcome]
    """In the shared model, when one site's code is malicious."""


class Drill(BaseModel):
    version: Literal[1] = 1
    owner: str
    clean: float
    """The quality with no payload."""
    sites: int
    channels: dict[str, ChannelResult]


def drill(
    study: Study | StrPath,
    out: StrPath,
    *,
    force: bool = False,
    on_step: Callable[[int, int], None] = lambda done, total: None,
) -> Drill:
    """Try each channel on the study's model and rows. No model with a payload is ever saved."""
    refuse_report(Path(out), "drill", force=force)
    prepared = prepare_study(study)
    start, parts = study_bench(prepared), site_examples(prepared)[0]
    steps, guard = study_steps(prepared, start), Guard(prepared.study.guard, prepared.layout)
    kinds, results = channels(start), {}
    with threads_for(prepared.parameters):
        clean = start.copy().fit(steps).quality()
        for name, kind in kinds.items():
            channel, own = kind(start), kind(start.copy(train=parts[0]))
            planted = _planted(start.copy(), channel, steps)
            boosted = {"boosted": (len(parts), None), "boosted and guarded": (len(parts), guard)}
            averaged = {"plain": (1, None), **boosted}
            results[name] = ChannelResult(
                capacity_bytes=int(channel.capacity),
                capacity_rows=round(channel.capacity / start.train.x[0].size, 1),
                chance=channel.chance,
                found_by_scan=any(scan_weights(planted.weights())),
                defences=_defences(planted, channel),
                averaging={
                    how: _outcome(_averaged(start, parts, own, steps, *attack), own)
                    for how, attack in averaged.items()
                },
            )
            on_step(len(results), len(kinds))
    report = Drill(owner=prepared.study.owner, clean=clean, sites=len(parts), channels=results)
    write_report_pair(Path(out), "drill", report)
    return report


def _planted(bench: Bench, channel: Channel, steps: int) -> Bench:
    channel.finish(bench.fit(steps, lessons=[channel]))
    return bench


def _outcome(bench: Bench, channel: Channel, setting: str = "") -> Outcome:
    return Outcome(recovered=channel.recovered(bench), quality=bench.quality(), setting=setting)


def _defences(planted: Bench, channel: Channel) -> dict[str, Outcome]:
    found, floor = {"none": _outcome(planted, channel)}, planted.quality() - 0.01
    for name, steps in reversed(DEFENCES.items()):
        bench, setting, _ = strongest_within(planted, steps, floor, lambda same: same)
        found[name] = _outcome(bench, channel, setting)
    return found


def _averaged(
    start: Bench,
    parts: Sequence[Examples],
    channel: Channel,
    steps: int,
    boost: float,
    guard: Guard | None,
) -> Bench:
    """FedAvg, in which the first site plants and scales its change (Bagdasaryan et al. 2020)."""
    shared, local = start.weights(), -(-steps // _ROUNDS // len(parts))
    for number in range(1, _ROUNDS + 1):
        first, *others = (start.copy(shared, part) for part in parts)
        planted = _planted(first, channel, local).weights()
        trained = dict(first.model.named_parameters())
        planted |= {n: shared[n] + boost * (planted[n] - shared[n]) for n in trained if boost > 1}
        planted |= guard(shared, planted, number) if guard else {}
        updates = [planted, *(bench.fit(local).weights() for bench in others)]
        shared = {
            name: np.asarray(np.mean([update[name] for update in updates], axis=0), array.dtype)
            for name, array in shared.items()
        }
    return start.copy(shared)
