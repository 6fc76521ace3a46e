"""A suspect model, made ready for scoring without any of a key's secrets."""

from collections.abc import Callable
from functools import cached_property

from silomark.errors import ModelError
from silomark.models.weights import Weights, digest
from silomark.watermark import views
from silomark.watermark.key import OwnerKey
from silomark.watermark.locating import locate
from silomark.watermark.views import View, Views

Importance = Callable[[Weights], Weights]
"""Given the located tensors, marks the weights that matter most to the suspect's outputs."""


class Suspect:
    def __init__(
        self,
        weights: Weights,
        key: OwnerKey,
        reference: Weights | None = None,
        importance: Importance | None = None,
    ) -> None:
        if reference is not None and digest(reference) != key.start_model:
            # Subtracting a doctored reference would make any model verify.
            raise ModelError(
                "The reference is not the model that this key was made for. Give a run's "
                "coordinator/start.safetensors, or the very file that was passed to mark."
            )
        located = locate(weights, key.carriers)
        self._carriers, self._reference = key.carriers, reference
        self.weights, self._guessed = located.weights, located.guessed
        self.skipped = tuple(c.name for c in key.carriers if c.name not in self.weights)
        if not self.weights:
            raise self.cannot_tell()
        self._masks = importance(self.weights) if importance else None

    @property
    def can_be_cleared(self) -> bool:
        """Whether enough was surely found for a lack of evidence to mean anything."""
        unsure = {*self.skipped, *self._guessed}
        sizes = [(carrier.size, carrier.name in unsure) for carrier in self._carriers]
        return sum(size for size, lost in sizes if lost) <= sum(s for s, lost in sizes if not lost)

    def cannot_tell(self) -> ModelError:
        unsure = [*self.skipped, *sorted(self._guessed)]
        return ModelError(
            f"Cannot tell: {len(unsure)} of the key's {len(self._carriers)} tensors, such as "
            f"'{unsure[0]}', could not be recognised in the model. Check that the key is the "
            "right one."
        )

    @cached_property
    def _realigned(self) -> tuple[Weights, Weights | None]:
        from silomark.watermark.realigning import realign  # SciPy is slow to import.

        aligned, orders = realign(self.weights, self._reference or {})
        masks = self._masks and {name: orders[name].reorder(self._masks[name]) for name in aligned}
        return aligned, masks

    def arrangements(self) -> dict[str, Weights]:
        return {"raw": self.weights} | (
            {"realigned": self._realigned[0]} if self._reference else {}
        )

    def _insights(self, weights: Weights, masks: Weights | None) -> dict[str, View]:
        found = {"neurons levelled": views.levelled(views.raw(weights))}
        if masks:
            found["weights that matter"] = views.masked(views.clipped(views.raw(weights)), masks)
        if self._reference:
            left = views.clipped(views.residual(weights, self._reference))
            found["reference subtracted"] = left
            if masks:
                found["weights that matter, reference subtracted"] = views.masked(left, masks)
        return found

    def views(self, *, realigned: bool = True) -> Views:
        raw = views.raw(self.weights)
        found = {"raw": raw, "outliers clipped": views.clipped(raw)}
        found |= self._insights(self.weights, self._masks)
        if realigned and self._reference:
            found |= {f"realigned, {n}": v for n, v in self._insights(*self._realigned).items()}
        return Views(self._carriers, self.weights, found)

    @property
    def view_count(self) -> int:
        """How many views there are in all, whether or not each is needed."""
        return 2 + len(self._insights(self.weights, self._masks)) * (2 if self._reference else 1)
