"""Makes a scheme's key, teaches its mark on the one training loop, and opens it again."""

from collections.abc import Sequence

import numpy as np
import torch

from silomark import keystream
from silomark.data.scaling import Scaling
from silomark.data.schema import Schema
from silomark.errors import ModelError, OwnerKeyError
from silomark.schemes import scheme_named
from silomark.schemes.adi import Adi
from silomark.schemes.base import Access, Scheme
from silomark.schemes.space import Space
from silomark.schemes.triggers import Triggers
from silomark.study.settings import WatermarkSettings
from silomark.training.bench import Bench
from silomark.training.card import ModelCard
from silomark.training.loop import Lesson
from silomark.training.rehearsal import Rehearsal
from silomark.watermark.key import IN_WEIGHTS, OwnerKey
from silomark.watermark.keygen import new_key
from silomark.watermark.kit import MAX_SIZE, STUDY_TRIGGERS, Kit

_FEWEST_STEPS, _SHARE_OF_TRAINING = 300, 1 / 12


def new_scheme(name: str, bench: Bench, owner: str, size: int | None = None) -> Scheme:
    """A fresh key for the bench's model, and what the scheme needs to know of its rows."""
    kind = scheme_named(name)
    if not 8 <= (size := size or kind.default_size) <= MAX_SIZE:
        raise ModelError(f"Use a size from 8 to {MAX_SIZE:,}.")
    settings = WatermarkSettings.model_validate({"method": name} if name in IN_WEIGHTS else {})
    key = new_key(bench.weights(), list(bench.matrices()), settings, owner=owner)
    key = key.model_copy(update={"method": name})
    scheme = kind(key, key.seed("mark"), bench.schema, size, {})
    scheme.gather(bench)
    return scheme


def sealed(scheme: Scheme, card: ModelCard) -> OwnerKey:
    """The key, with all that it takes to verify the mark later."""
    kit = Kit.of(scheme.key.method, scheme.size, card.model_dump_json(), scheme.kept)
    return scheme.key.model_copy(update={"kit": kit})


def card_of(key: OwnerKey) -> ModelCard:
    if key.kit is None:
        raise OwnerKeyError("This key's mark lies in the weights only. Give the model's file.")
    return ModelCard.read({"silomark": key.kit.card}, "The key")


def study_triggers(
    key: OwnerKey | None, seed: bytes, schema: Schema, scaling: Scaling | None
) -> Triggers:
    """What a study's sites train in. It needs nothing from their rows but the pooled scaling."""
    levels = {"levels": Space.standard(schema, scaling).levels}
    return Adi(key, seed, schema, STUDY_TRIGGERS, levels)  # type: ignore[arg-type]


def opened(key: OwnerKey, scaling: Scaling | None = None, recipient: str | None = None) -> Scheme:
    """A study's key knows no `scaling`, so it has to be given."""
    schema, kit = card_of(key).inputs, key.kit
    assert kit is not None
    if not (kept := kit.opened()):
        return study_triggers(key, key.trigger_seed(), schema, scaling)
    seed = key.seed("mark")
    if recipient is not None:
        seed = keystream.derive(key.seed("fingerprint"), f"recipient/{recipient}")
    scheme = scheme_named(kit.scheme)(key, seed, schema, kit.size, kept)
    # A recipient's scheme comes after the owner's, and differs from it only in its seed.
    if recipient is None and not _holds_together(scheme):
        raise OwnerKeyError("The key's samples do not fit its model. Restore it from a backup.")
    return scheme


def _holds_together(scheme: Scheme) -> bool:
    """Whoever edits a key can mend its checksum, so its parts are tried out."""
    samples = {"ordinary", "samples"} & set(scheme.kept)
    if any(scheme.kept[name].shape[1:] != scheme.schema.shape for name in samples):
        return False
    try:
        if isinstance(scheme, Triggers):
            scheme.reading(np.zeros(len(scheme.probe().x), int))
    except (LookupError, ValueError, ArithmeticError):
        return False
    return True


def brief_steps(steps: int) -> int:
    return max(_FEWEST_STEPS, round(steps * _SHARE_OF_TRAINING))


def embed(
    schemes: Sequence[Scheme], bench: Bench, steps: int, *, from_scratch: bool, tries: int = 3
) -> Bench:
    """A marked copy. `steps` is the model's own training, of which fine-tuning takes a part."""
    brief = brief_steps(steps) * sum(scheme.effort for scheme in schemes)
    for length in [steps + brief] if from_scratch else [brief, 4 * brief, 12 * brief][:tries]:
        marked = taught(schemes, bench, length)
        readings = [scheme.read(Access.of(marked)) for scheme in schemes]
        if all(reading.marked and reading.wdr > 0.8 for reading in readings):
            break
    return marked


def taught(schemes: Sequence[Scheme], bench: Bench, steps: int) -> Bench:
    marked = bench.copy()
    if lessons := [lesson for scheme in schemes for lesson in scheme.lessons(marked)]:
        marked.fit(steps, schemes[0].rate, lessons)
    for scheme in schemes:
        scheme.finish(marked)
    return marked


def study_lesson(seed: bytes, schema: Schema, scaling: Scaling | None) -> Lesson:
    probe = study_triggers(None, seed, schema, scaling).probe()
    x = scaling.inputs(probe.x) if scaling else probe.x.astype(np.float32)
    return Rehearsal(torch.from_numpy(x), torch.from_numpy(probe.labels))
