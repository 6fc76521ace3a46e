"""Writes what a site keeps when a study ends: its copy of the model, and its own page."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from silomark.exfiltration.guard import Guard
from silomark.federation.site import Outcome
from silomark.files import write_atomic
from silomark.models.weights import Weights, write_model
from silomark.report.pages import site_page
from silomark.report.results import SiteReport
from silomark.training.card import ModelCard


@dataclass(frozen=True, repr=False)
class SiteOutputs:
    folder_of: Callable[[str], Path]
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
        folder = self.folder_of(learner.site)
        write_model(folder / "model.safetensors", weights, card.metadata())
        bounded = learner.guard.bounded if isinstance(learner.guard, Guard) else []
        report = SiteReport(
            site=learner.site,
            owner=learner.study.owner,
            training_rows=len(learner.holding.train),
            together=outcome.together,
            alone=outcome.alone,
            missing=learner.holding.missing,
            commitment=outcome.commitment,
            warnings=[
                f"The privacy noise hid the scale of {', '.join(learner.unscaled)}. Give 'bounds' "
                "under [privacy], or raise epsilon."
            ]
            * bool(learner.unscaled)
            + [
                f"The guard shortened the update of '{learner.site}' in {len(bounded)} round(s). "
                "Check the model's code, or lower learning_rate."
            ]
            * bool(bounded),
        )
        write_atomic(folder / "report.json", report.model_dump_json(indent=1).encode())
        write_atomic(folder / "report.html", site_page(report).encode())
