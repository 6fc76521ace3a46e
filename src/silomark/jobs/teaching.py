"""Marks a model by one of the schemes that train, on a study's rows."""

from typing import NamedTuple

from silomark.errors import ModelError, OwnerKeyError, StudyError
from silomark.files import StrPath
from silomark.jobs.benches import study_bench, study_steps
from silomark.jobs.preparing import prepare_study
from silomark.jobs.rehearsing import threads_for
from silomark.jobs.scanning import card_of
from silomark.models.forms import unwrapped
from silomark.models.forms.stored import Stored
from silomark.models.weights import Weights, digest
from silomark.privacy.ledger import Ledger, ledger_path
from silomark.schemes import embedding, scheme_named
from silomark.schemes.base import Access
from silomark.schemes.verdicts import verdict_of
from silomark.study.settings import Study
from silomark.watermark.key import OwnerKey
from silomark.watermark.verdict import Verdict


class Taught(NamedTuple):
    weights: Weights
    key: OwnerKey
    verdict: Verdict
    cost: float
    """In accuracy, or R², on the study's test rows."""


def teach(
    stored: Stored,
    study: Study | StrPath | None,
    name: str,
    key: OwnerKey | None,
    *,
    owner: str | None,
    recipient: str | None,
    size: int | None,
    from_scratch: bool,
) -> Taught:
    """Without `key`, a new one is made."""
    kind, card = scheme_named(name), card_of(stored)
    if study is None:
        raise StudyError(f"The scheme '{name}' trains the model. Name its rows with --study.")
    if recipient is not None and not kind.fingerprints:
        raise ModelError("For a recipient, use the scheme additive, zhang-content, guo or li.")
    prepared = prepare_study(study)
    if prepared.study.privacy or (card and card.epsilon):
        raise StudyError(
            "Training on the rows again would void the epsilon. Use the additive scheme, or set "
            "triggers = true under [watermark] for the study itself."
        )
    for site in prepared.study.sites:
        Ledger(ledger_path(prepared.study, site)).refuse_unprotected()
    names = {unwrapped(name): name for name in stored.weights}
    shapes = {
        n: unwrapped(n) in names and stored.weights[names[unwrapped(n)]].shape
        for n in prepared.start
    }
    if shapes != {n: array.shape for n, array in prepared.start.items()}:
        raise ModelError("The model is not the study's. Give the study that it was trained in.")
    bench = study_bench(prepared).copy({n: stored.weights[names[unwrapped(n)]] for n in shapes})
    bench.scaling = (card and card.scaling) or bench.scaling
    if key is not None and (key.kit is None or digest(stored.weights) != key.start_model):
        raise OwnerKeyError("The key belongs to another model. Name a new key file for this one.")
    if key is not None and name == "riga":
        raise OwnerKeyError("A RIGA key is trained with its one copy. Name a new key file.")

    with threads_for(prepared.parameters):
        before, steps = bench.quality(), study_steps(prepared, bench)
        if from_scratch:
            bench = bench.fresh(bench.seed)
            if kind.needs_a_trained_model:
                bench, from_scratch = bench.fit(steps, 2e-3), False
        if key is None:
            scheme = embedding.new_scheme(name, bench, owner or prepared.study.owner, size)
            scheme.key = scheme.key.model_copy(update={"start_model": digest(stored.weights)})
        else:
            scheme = embedding.opened(key)
        own_card = prepared.card(bench.scaling)
        known = key or embedding.sealed(scheme, own_card)
        schemes = [scheme, *([embedding.opened(known, None, recipient)] if recipient else [])]
        marked = embedding.embed(schemes, bench, steps, from_scratch=from_scratch)
        weights = {names[unwrapped(n)]: array for n, array in marked.weights().items()}
        weights = {n: weights.get(n, old).astype(old.dtype) for n, old in stored.weights.items()}
        saved = marked.copy({n: weights[names[unwrapped(n)]] for n in shapes})
        readings = [one.read(Access.of(saved)) for one in schemes]
    if not all(reading.marked for reading in readings):
        raise ModelError(
            f"The mark did not take ({min(r.wdr for r in readings):.0%} matches), so nothing was "
            "written. Use a larger model or --size, --from-scratch, or another scheme."
        )
    key = key or embedding.sealed(scheme, own_card)
    verdict = verdict_of(readings[0], key, name, by_queries=kind.by_queries)
    return Taught(weights, key, verdict, before - saved.quality())
