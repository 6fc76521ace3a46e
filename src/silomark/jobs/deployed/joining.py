"""A site asks to join a study, and accepts its roster and terms."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from silomark.data.describing import Description, describe
from silomark.data.leaks import leaking_columns
from silomark.data.schema import Rows
from silomark.data.sources import drop_unlabelled, encode, open_source
from silomark.engines.flare.kits import require_flare
from silomark.errors import FileError, ProtocolError
from silomark.federation.vault import Vault
from silomark.files import StrPath, write_atomic
from silomark.jobs.deployed.papers import (
    Approval,
    Charter,
    Invitation,
    Request,
    Terms,
    certificate_name,
    hash_of,
    spoken,
)
from silomark.jobs.deployed.party import PartyFolder, new_folder
from silomark.jobs.deployed.policy import SiteSettings
from silomark.privacy.ledger import Ledger, beside
from silomark.study.loading import load_section, parse_section
from silomark.study.writing import section_text


class Asked(BaseModel):
    request: str
    """The file to send to the coordinator."""
    description: Description
    """All that it says about the data."""
    notes: list[str]


class Review(BaseModel):
    accepted: bool
    fingerprint: str
    study_hash: str
    study: str
    """The file to read before accepting."""
    owner: str
    sites: list[str]
    mode: str
    model: str
    rounds: int
    rows: int
    warnings: list[str]


@dataclass(frozen=True)
class SiteFolder(PartyFolder):
    @property
    def settings_file(self) -> Path:
        return self.root / "site.toml"

    @property
    def vault_file(self) -> Path:
        return self.root / "site.key"

    @property
    def accepted(self) -> Path:
        return self.root / "accepted.approval"

    def settings(self) -> SiteSettings:
        if not (self.settings_file.exists() and self.vault_file.exists()):
            raise FileError(
                f"{self.root} is not a site's folder. Make one with: silomark site join"
            )
        return load_section(SiteSettings, self.settings_file)

    def ledger(self) -> Ledger:
        settings = self.settings()
        return Ledger(
            beside((self.root / (settings.ledger or settings.data).expanduser()).resolve())
        )

    def rows(self, terms: Terms) -> Rows:
        settings = self.settings()
        settings.check(terms.study, self.settings_file)
        if terms.study.privacy is None:
            self.ledger().refuse_unprotected()
        source = open_source(
            self.root / settings.data.expanduser(), settings.reading(terms.study.data)
        )
        return encode(source, terms.data_schema, labelled=True, unlabelled=drop_unlabelled(source))


def join_study(
    invitation: StrPath,
    out: StrPath,
    *,
    name: str,
    data: StrPath,
    encoding: str | None = None,
    decimal: str | None = None,
) -> Asked:
    """Make a site's folder with its private keys, and a request that holds only public ones."""
    invited = Invitation.read(Path(invitation), "an invitation")
    own = {"name": name, "data": Path(data).resolve(), "encoding": encoding, "decimal": decimal}
    settings = parse_section(SiteSettings, own)
    require_flare()
    reading = settings.reading(invited.data)
    source = open_source(settings.data, reading)
    drop_unlabelled(source)
    description, notes = describe(source, reading)
    with new_folder(Path(out).absolute()) as root:
        folder = SiteFolder(root)
        identity = Vault(folder.vault_file).identity.public
        request = Request(
            invitation=hash_of(invited),
            name=name,
            identity=identity,
            description=description,
            certificate=folder.kits.request_site(certificate_name(identity)),
        )
        write_atomic(folder.invitation_file, invited.model_dump_json(indent=1).encode())
        write_atomic(folder.settings_file, section_text(settings).encode())
        write_atomic(root / f"{name}.request", request.model_dump_json(indent=1).encode())
    return Asked(request=str(Path(out, f"{name}.request")), description=description, notes=notes)


def accept_study(folder: StrPath, approval: StrPath, *, fingerprint: str | None = None) -> Review:
    """Check an approval against the policy and the data. With its `fingerprint`, also pin it.

    Take the fingerprint from the other sites, not from the coordinator.
    """
    home = SiteFolder(Path(folder).absolute())
    settings, (offered, start) = home.settings(), Approval.open(Path(approval))
    terms, roster = offered.charter.terms, offered.charter.roster
    _check_charter(home, settings.name, offered.charter)
    if fingerprint is not None and _digits(fingerprint) != _digits(spoken(roster.fingerprint)):
        raise ProtocolError(
            f"This approval's fingerprint is {spoken(roster.fingerprint)}, not the one given. If "
            "it was typed rightly, the sites got different rosters or studies: do not go on."
        )
    shown = home.root / ("study.toml" if fingerprint else "offered.toml")
    rows, schema = home.rows(terms), terms.data_schema
    leaks = leaking_columns([rows], schema) if schema.form == "table" else []
    if fingerprint is not None:
        with home.locked():
            name = certificate_name(roster.members[settings.name])
            home.kits.package(name, offered.certificate, home.invitation().authority)
            offered.write(home.accepted, start)
            (home.root / "offered.toml").unlink(missing_ok=True)
    write_atomic(shown, terms.study_text.encode())
    return Review(
        accepted=fingerprint is not None,
        fingerprint=spoken(roster.fingerprint),
        study_hash=terms.study_hash,
        study=str(Path(folder, shown.name)),
        owner=terms.study.owner,
        sites=[*roster.members],
        mode=terms.study.aggregation.mode,
        model=str(terms.study.model.kind),
        rounds=terms.study.training.rounds,
        rows=len(rows.x),
        warnings=[
            f"Column '{name}' gives the label away here. Tell the coordinator." for name in leaks
        ],
    )


def _digits(text: str) -> str:
    return "".join(filter(str.isalnum, text.lower()))


def _check_charter(home: SiteFolder, name: str, charter: Charter) -> None:
    invitation, terms, roster = home.invitation(), charter.terms, charter.roster
    if terms.invitation != hash_of(invitation):
        raise ProtocolError("This approval is for another study than this site asked to join.")
    invitation.coordinator.verify(charter.signature, Charter.statement(roster))
    if roster.terms != hash_of(terms) or [*roster.members] != [*terms.study.sites]:
        raise ProtocolError(
            "The approval's study is not the one that was signed. Ask for it again."
        )
    if roster.members.get(name) != Vault(home.vault_file).identity.public:
        raise ProtocolError(
            f"The roster does not hold this site's own keys under '{name}'. Do not go on, and "
            "tell the other sites."
        )
    if home.accepted.exists():
        pinned = Approval.open(home.accepted)[0].charter.roster
        if roster.fingerprint != pinned.fingerprint and roster.number <= pinned.number:
            raise ProtocolError("This site has accepted a newer roster. Use the latest approval.")
