"""A study on FeatureCloud, whose coordinator is also a site."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic, perf_counter
from typing import Any

from silomark.data.describing import Description, describe, merge
from silomark.data.sources import drop_unlabelled, encode, open_source
from silomark.errors import NetworkError, ProtocolError, StudyError
from silomark.featurecloud.protocol import Relay
from silomark.federation.coordinator import Coordinator
from silomark.federation.site import Site
from silomark.federation.vault import Vault
from silomark.identity import PublicIdentity, Roster, digest_of
from silomark.jobs.accounts import ready_site
from silomark.jobs.deployed.papers import spoken
from silomark.jobs.preparing import Prepared, prepare_built
from silomark.jobs.run_folder import RELEASED, RunFolder
from silomark.jobs.running import settle_start_and_key
from silomark.jobs.summarising import summarise, write_report
from silomark.models.weights import digest
from silomark.privacy.ledger import Ledger, beside
from silomark.study.loading import parse_study
from silomark.study.settings import SiteName
from silomark.training.holdings import RowHolding
from silomark.wire import Header, read_header

_DEADLINE = 3600.0


class Introduction(Header):
    client: str
    name: SiteName
    identity: PublicIdentity
    description: Description


def train(
    relay: Relay, source: Path, out: Path, *, file: str, name: str = "", **settings: Any
) -> None:
    """`settings` are a study file's. Each site states them, and they must agree."""
    setup, vault, name = relay.setup, Vault(), name or relay.setup.id
    draft = parse_study(settings | {"sites": dict.fromkeys(setup.clients, "")}, folder=source)
    rows = open_source(source / file, draft.data)
    unlabelled, description = drop_unlabelled(rows), describe(rows, draft.data)[0]
    own = Introduction(
        client=setup.id, name=name, identity=vault.identity.public, description=description
    )
    members = _meet(relay, own)
    study = parse_study(settings | {"sites": dict.fromkeys(members, "")}, folder=source)
    schema = merge({site: one.description for site, one in members.items()}, study.data).schema
    holding = RowHolding(
        name, encode(rows, schema, labelled=True, unlabelled=unlabelled), schema, study.seed
    )
    prepared = prepare_built(study, schema, {name: holding})
    terms = digest_of("terms", study.digest(), schema.model_dump_json(), digest(prepared.start))
    roster = Roster(
        terms=terms.hex(), members={site: one.identity for site, one in members.items()}
    )
    relay.message = f"Roster {spoken(roster.fingerprint)[:29]}"
    # The input folder cannot be written to, so the ledger goes on in the output.
    ledger = beside(out / Path(file).name)
    if beside(source / file).exists():
        shutil.copyfile(beside(source / file), ledger)
    site = ready_site(prepared, roster, vault, Ledger(ledger), out)
    if setup.coordinator:
        transport = _Relayed(relay, {site: one.client for site, one in members.items()}, site)
        _coordinate(prepared, roster, transport, RunFolder(out / "study"), relay)
    while not site.is_closed:
        relay.send(list(site.handle(relay.receive()[1])))
    (out / RELEASED).unlink(missing_ok=True)


def _meet(relay: Relay, own: Introduction) -> dict[str, Introduction]:
    others = [client for client in relay.setup.clients if client != own.client]
    if relay.setup.coordinator:
        found = [own, *(read_header(relay.receive(_DEADLINE)[1], Introduction) for _ in others)]
        for client in others:
            relay.send([one.frame() for one in found], client)
    else:
        relay.send([own.frame()])
        found = [read_header(iter([frame]), Introduction) for frame in relay.receive()[1]]
    if own not in found or sorted(one.client for one in found) != sorted(relay.setup.clients):
        raise ProtocolError("The roster is not the project's participants. Start the run again.")
    if len({one.name for one in found}) < len(found):
        raise StudyError("Two sites have one name. Change 'name' in one config.yml.")
    return {one.name: one for one in sorted(found, key=lambda one: one.name)}


def _coordinate(
    prepared: Prepared, roster: Roster, transport: "_Relayed", folder: RunFolder, relay: Relay
) -> None:
    began, key = perf_counter(), settle_start_and_key(folder, prepared, prepared.new_key())
    coordinator = Coordinator(
        prepared.plan(roster), prepared.start, key, transport, folder.duties()
    )
    rounds = prepared.study.training.rounds
    progress = coordinator.run(lambda done: setattr(relay, "progress", done.rounds_done / rounds))
    write_report(folder, summarise(prepared, key, progress, perf_counter() - began, None))
    coordinator.deliver()
    folder.forget_secrets()
    coordinator.close()


class _Relayed:
    def __init__(self, relay: Relay, clients: dict[str, str], own: Site) -> None:
        self._relay, self._clients, self._own = relay, clients, own

    def reachable(self, sites: Sequence[str], *, patient: bool) -> list[str]:
        return list(sites)

    def exchange(
        self, sites: Sequence[str], request_for: Callable[[str], Iterable[bytes]]
    ) -> Iterator[tuple[str, Iterator[bytes]]]:
        waiting = {self._clients[site]: site for site in sites if site != self._own.name}
        for client, site in waiting.items():
            self._relay.send(request_for(site), client)
        if self._own.name in sites:
            yield self._own.name, self._own.handle(request_for(self._own.name))
        until = monotonic() + _DEADLINE
        with suppress(NetworkError):
            while waiting:
                client, frames = self._relay.receive(max(0, until - monotonic()))
                if client in waiting:
                    yield waiting.pop(client), frames
