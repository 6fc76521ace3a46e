"""silomark's two marks, which need no training, behind the same interface."""

from silomark.errors import ModelError
from silomark.models.weights import to_state_dict
from silomark.schemes.base import Access, Reading, Scheme
from silomark.training.bench import Bench
from silomark.watermark.finished import mark_clear
from silomark.watermark.verdict import judge


class InWeights(Scheme):
    default_size = 256
    fingerprints = needs_a_trained_model = True

    def finish(self, bench: Bench) -> None:
        bench.model.load_state_dict(to_state_dict(mark_clear(bench.weights(), self.key)))

    def read(self, suspect: Access) -> Reading:
        if suspect.weights is None:
            raise ModelError("This mark lies in the weights, so it needs the model's file.")
        verdict = judge(suspect.weights, self.key)
        return Reading(verdict.log10_p, verdict.wdr, verdict.bits)
