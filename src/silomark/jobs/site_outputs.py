"""Writes what a site keeps when a study ends: its copy of the model, and its own page."""

from dataclasses import dataclass

from silomark.federation.site import Outcome
from silomark.files import write_atomic
from silomark.jobs.run_folder import RunFolder
from silomark.models.weights import Weights, write_model
from silomark.report.pages import site_page
from silomark.report.results import SiteReport
from silomark.training.card import ModelCard


@dataclass(frozen=True, repr=False)
class SiteOutputs:
    folder: RunFolder
    kind: str | None
    start: Weights
    """Gives the copy its frozen tensors, and every tensor its type."""

    def __call__(self, outcome: Outcome) -> None:
        learner = outcome.learner
        card = ModelCard.of(self.kind, learner.study, learner.holding.schema, learner.scaling)
        weights = {
            name: outcome.weights.get(name, array).astype(array.dtype, copy=False)
            for name, array in self.start.items()
        }
        write_model(self.folder.model(learner.site), weights, card.metadata())
        report = SiteReport(
            site=learner.site,
            owner=learner.study.owner,
            training_rows=len(learner.holding.train),
            together=outcome.together,
            alone=outcome.alone,
            missing=learner.holding.missing,
            commitment=outcome.commitment,
        )
        folder = self.folder.site(learner.site)
        write_atomic(folder / "report.json", report.model_dump_json(indent=1).encode())
        write_atomic(folder / "report.html", site_page(report).encode())
