"""Attacks a copy, and sets what each attack costs against the evidence that it leaves."""

from collections.abc import Callable
from pathlib import Path

from silomark.attacks import anyone, insider
from silomark.attacks.replaying import accomplices, replay
from silomark.attacks.thief import Attack, Thief
from silomark.data.scaling import Scaling
from silomark.errors import ModelError, StudyError
from silomark.files import StrPath, refuse_report
from silomark.jobs.judging import reference_for
from silomark.jobs.preparing import Prepared, prepare_study
from silomark.jobs.rehearsing import threads_for
from silomark.models.forms import open_model
from silomark.models.weights import ModelLike, Weights, digest
from silomark.report.pages import write_stress
from silomark.report.results import AttackResult, StressReport
from silomark.study.settings import Study
from silomark.training.card import ModelCard
from silomark.training.importance import important, sensitivities
from silomark.training.learner import Learner, summed
from silomark.training.metrics import Tally
from silomark.watermark.key import OwnerKey
from silomark.watermark.key_file import as_key
from silomark.watermark.suspect import Suspect
from silomark.watermark.tracing import Scores
from silomark.watermark.verdict import judge

_WORTH_STEALING = 0.01


def stress(
    model: ModelLike,
    key: OwnerKey | StrPath,
    study: Study | StrPath,
    out: StrPath,
    *,
    reference: "ModelLike | None" = None,
    passphrase: str | None = None,
    force: bool = False,
    on_attack: Callable[[int, int], None] | None = None,
) -> StressReport:
    """Run a fixed grid of attacks on a marked copy, and write `stress.html` and `stress.json`."""
    refuse_report(Path(out), "stress", force=force)
    opened, prepared = as_key(key, passphrase), prepare_study(study)
    stored = reference_for(reference, key, opened)
    start = stored.weights if stored else None
    if start is None and digest(prepared.start) == opened.start_model:
        start = prepared.start
    copy = open_model(model)
    # A private study's scaling is noisy, and cannot be worked out again.
    scaling = ModelCard.read(copy.metadata, "The copy").scaling if prepared.study.privacy else None
    with threads_for(prepared.parameters):
        bench = _Bench(prepared, copy.weights, opened, start, scaling)
        grid, results = bench.grid(), []
        for attack in grid:
            results.append(bench.outcome(attack))
            if on_attack is not None:
                on_attack(len(results), len(grid))
    report = StressReport(
        owner=opened.owner,
        thief=bench.thief.learner.site,
        metric="accuracy" if prepared.schema.answers else "r2",
        alone=bench.alone,
        traceable=bool(bench.leakers),
        with_reference=start is not None,
        attacks=results,
    )
    write_stress(Path(out), report)
    return report


class _Bench:
    def __init__(
        self,
        prepared: Prepared,
        stolen: Weights,
        key: OwnerKey,
        start: Weights | None,
        scaling: Scaling | None,
    ) -> None:
        if {n: a.shape for n, a in stolen.items()} != {
            n: a.shape for n, a in prepared.start.items()
        }:
            raise ModelError("The model is not the study's. Give the study that it was trained in.")
        if not judge(stolen, key).marked:
            raise ModelError(
                "The model does not carry this key's mark, so there is none to attack."
            )
        self._prepared, self._stolen, self._key, self._start = prepared, stolen, key, start
        self._learners = {site: prepared.learner(site) for site in prepared.study.sites}
        if not any(len(holding.test) for holding in prepared.holdings.values()):
            raise StudyError("The study has no test rows to measure an attack's cost on. Add rows.")
        pooled = summed([learner.statistics() for learner in self._learners.values()])
        for learner in self._learners.values():
            learner.adopt(pooled)
            learner.scaling = scaling or learner.scaling
        traced = Scores(Suspect(stolen, key).views(), key).accused() if key.recipients else []
        self.leakers = [found.recipient for found in traced]
        sites = [site for site in self.leakers if site in self._learners] or list(self._learners)
        self.thief = Thief(self._learners[sites[0]], prepared.layout.matrices)
        own = self.thief.learner
        own.load(prepared.start)
        for round_number in range(1, prepared.study.training.rounds + 1):
            own.train(round_number)
        self.alone = self._quality(self.thief.current())

    def grid(self) -> list[Attack]:
        grid = [Attack("None", "the copy as it is", lambda: self._stolen)]
        grid += anyone.attacks(self.thief, self._stolen)
        # Insiders need the very study that made the key, to be run again. Noise cannot be.
        study = self._prepared.study
        if self._start is None or self._key.study != study.digest() or study.privacy:
            return grid
        rerun = self._prepared.plan(), self._learners, self._start, self._key, self.thief
        hoard = replay(*rerun, cheating=False)

        def doctored() -> Weights:
            return replay(*rerun, cheating=True).copies[-1]

        return [*grid, *insider.attacks(self.thief, hoard, doctored)]

    def _quality(self, weights: Weights) -> float:
        learners: list[Learner] = list(self._learners.values())
        tally = Tally(len(self._prepared.schema.answers))
        learners[0].load(weights)  # They share one model.
        metrics = learners[0].summarise(tally, summed([each.test(tally) for each in learners]))
        return (metrics.accuracy if tally.classes else metrics.r2) or 0.0

    def outcome(self, attack: Attack) -> AttackResult:
        result = AttackResult(name=attack.name, setting=attack.setting, insider=attack.insider)
        try:
            weights = attack.run()
            result.quality = self._quality(weights)
        except ModelError:
            return result  # The attack broke the model, or the study.
        # The judge's sample rows are not the thief's.
        judges = list(self._learners.values())[-1]
        rows = judges.holding.test if len(judges.holding.test) else judges.holding.train
        sample = Thief(judges, []).sample(rows)
        masks = important(sensitivities(judges.model, sample))
        suspect = Suspect(weights, self._key, self._start, lambda _: masks)
        verdict = judge(suspect, self._key)
        result.score, result.log10_p, result.wdr = verdict.score, verdict.log10_p, verdict.wdr
        result.marked = verdict.marked
        result.worth_it = result.quality >= self.alone + _WORTH_STEALING
        if self.leakers:
            guilty = self.leakers
            if attack.insider:
                guilty = accomplices(list(self._learners), self.thief.learner.site)[
                    : attack.culprits
                ]
            accused = Scores(suspect.views(), self._key).accused()
            result.named = {e.recipient: e.score for e in accused if e.recipient in guilty}
            result.innocents_accused = [e.recipient for e in accused if e.recipient not in guilty]
            result.traced = len(result.named) == len(guilty)
        return result
