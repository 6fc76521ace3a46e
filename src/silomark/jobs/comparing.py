"""Tries the watermark schemes side by side on a study's own model and rows."""

from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from time import process_time

import numpy as np

from silomark.attacks.grid import Rival, is_detected
from silomark.errors import ModelError, StudyError
from silomark.files import StrPath, refuse_report
from silomark.jobs.benches import site_examples, study_bench, study_steps
from silomark.jobs.preparing import Prepared, prepare_built, prepare_study
from silomark.jobs.rehearsing import threads_for
from silomark.report.comparison import Comparison, Trial, write_comparison
from silomark.schemes import embedding, scheme_named
from silomark.schemes.base import Access
from silomark.study.loading import parse_section
from silomark.study.settings import ModelSettings, Study
from silomark.training.bench import Bench, Examples
from silomark.watermark.key import SCHEMES

_WRONG_KEYS = 20
_SMALL_STUDY_STEPS = 3600


def compare(
    study: Study | StrPath,
    out: StrPath,
    *,
    schemes: Sequence[str] = (),
    models: Sequence[str] = (),
    sizes: Sequence[float] = (),
    from_scratch: bool = False,
    force: bool = False,
    on_trial: Callable[[int, int], None] = lambda done, total: None,
) -> Comparison:
    """Write `compare.html` and `.json`. The last site is the thief, and the others the owner.

    `models` are kinds, or an mlp's widths as `64x32`. `sizes` are trigger sets as shares of the
    training rows. `from_scratch` tries that as well as fine-tuning.
    """
    refuse_report(Path(out), "compare", force=force)
    kinds = {name: scheme_named(name) for name in schemes or SCHEMES}
    prepared = prepare_study(study)
    if len(prepared.holdings) < 2 or not prepared.schema.answers:
        raise StudyError("compare needs a classifier, and a second site to play the thief.")
    if not all(0 < size <= 0.5 for size in sizes):
        raise StudyError("Give each size as a share of the rows, such as 0.002.")
    variants = {model: _with_model(prepared, model) for model in models}
    cases = [
        (name, size, scratch)
        for name, kind in kinds.items()
        for size, scratch in product(
            (sizes if kind.by_queries else ()) or [0.0],
            [False, True][: 1 + (from_scratch and not kind.needs_a_trained_model)],
        )
    ]
    trials, skipped = [], {}
    for number, (model, variant) in enumerate((variants or {str(prepared.kind): prepared}).items()):
        with threads_for(variant.parameters):
            arena = _Arena(variant, model)
            for done, (name, size, scratch) in enumerate(cases, number * len(cases) + 1):
                try:
                    trials.append(arena.trial(name, size, from_scratch=scratch))
                except ModelError as error:
                    skipped[f"{name} on {model}"] = str(error)
                on_trial(done, len(cases) * max(1, len(variants)))
    if not trials:
        raise ModelError(f"No scheme fits this study. {' '.join(skipped.values())}")
    report = Comparison.of(prepared.study.owner, trials, skipped)
    write_comparison(Path(out), report)
    return report


def _with_model(prepared: Prepared, model: str) -> Prepared:
    widths = model.split("x")
    settings = {"kind": "mlp", "hidden": widths} if model[:1].isdigit() else {"kind": model}
    unmarked = prepared.study.watermark.model_copy(update={"fingerprints": False})
    changes = {"model": parse_section(ModelSettings, settings), "watermark": unmarked}
    return prepare_built(
        prepared.study.model_copy(update=changes), prepared.schema, prepared.holdings
    )


class _Arena:
    def __init__(self, prepared: Prepared, model: str) -> None:
        *own, stolen = site_examples(prepared)[0]
        self._start: Bench = study_bench(prepared).copy(train=Examples.joined(own))
        self._model, self._steps, began = model, study_steps(prepared, self._start), process_time()
        self._trained = self._start.copy().fit(self._steps, 2e-3)
        self._seconds, self._clean = process_time() - began, self._trained.quality()
        self._control = self._trained.copy().fit(embedding.brief_steps(self._steps), 2e-3)
        learner = prepared.learner(list(prepared.holdings)[-1])
        learner.scaling = self._start.scaling
        self._rival = Rival(learner, self._trained.copy(train=stolen), self._steps)

    def trial(self, name: str, share: float, *, from_scratch: bool) -> Trial:
        bench, began = self._start if from_scratch else self._trained, process_time()
        size = share and max(8, round(share * len(bench.train.y)))
        scheme = embedding.new_scheme(name, bench, "The owner", int(size) if size else None)
        # Second tries take seconds in a small study, and longer than its training in a large one.
        tries = 3 if self._steps < _SMALL_STUDY_STEPS else 1
        marked = embedding.embed(
            [scheme], bench, self._steps, from_scratch=from_scratch, tries=tries
        )
        seconds, found = process_time() - began, scheme.read(Access.of(marked))
        innocent = [scheme.read(Access.of(one)) for one in (self._trained, self._control)]
        innocent += [scheme.rekeyed().read(Access.of(marked)) for _ in range(_WRONG_KEYS)]
        return Trial(
            scheme=name,
            model=self._model,
            size=scheme.size,
            from_scratch=from_scratch,
            by_queries=scheme.by_queries,
            marked=bool(found.marked),
            wdr=found.wdr,
            bits=found.bits,
            level=found.level,
            quality=marked.quality(),
            cost=self._clean - marked.quality(),
            time_share=max(0.0, seconds / self._seconds - from_scratch),
            false_alarms=int(np.sum([reading.marked for reading in innocent])),
            detected=is_detected(marked, self._trained, self._control),
            attacks=self._rival.attack(marked, scheme),
        )
