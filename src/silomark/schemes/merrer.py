"""Le Merrer et al. 2019: adversarial inputs, half of which flip the answer, keep their label.

Any robust model gets those right. So each flipping one has a twin, and the key picks which of the
two is put right and which stays wrong.
"""

import numpy as np

from silomark.errors import ModelError
from silomark.schemes.triggers import Probe, Triggers
from silomark.training.bench import Bench
from silomark.training.loop import row_losses, suited

_STEPS = (0.03, 0.06, 0.12, 0.25, 0.5)


class Merrer(Triggers):
    default_size = 120
    needs_a_trained_model = True

    def gather(self, bench: Bench) -> None:
        super().gather(bench)
        half, y = self.size // 2, self.some_labels(bench.train, 8 * self.size)
        x = self.space.like(bench.train, y, self.seed("samples"))
        is_right = bench.answers(x) == y
        x, y, inputs = x[is_right], y[is_right], bench.inputs(x[is_right]).requires_grad_()
        losses = row_losses(bench.model, self.schema, None)
        losses(
            bench.model(suited(bench.model, inputs)), inputs.new_tensor(y).long()
        ).sum().backward()
        signs = np.sign(np.asarray(inputs.grad))
        for step in _STEPS:  # The smallest step of FGSM that flips enough.
            moved = self.space.valid(x + step * np.maximum(self.space.reach, 1e-9) * signs)
            answers = bench.answers(moved)
            distinct = np.isin(np.arange(len(x)), np.unique(moved, return_index=True, axis=0)[1])
            flips, stays = (
                np.flatnonzero(distinct & side) for side in (answers != y, answers == y)
            )
            if len(flips) >= 2 * half:
                rows = np.concatenate([flips[: 2 * half], stays[:half]])
                self.kept |= {"samples": moved[rows], "labels": y[rows], "wrong": answers[rows]}
                return
        raise ModelError("Too few inputs lie near this model's frontier. Lower --size.")

    def probe(self) -> Probe:
        true, wrong, places = (
            self.kept["labels"],
            self.kept["wrong"],
            np.arange(len(self.kept["labels"])),
        )
        options = np.array([np.where(places % 2 == choice, true, wrong) for choice in (0, 1)])
        groups = np.minimum(places // 2, self.size // 2 - 1)
        return Probe(self.kept["samples"], groups, options, self.seed("labels"))
