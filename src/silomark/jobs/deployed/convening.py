"""The coordinator opens a study, and keeps its roster."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from silomark.data.describing import merge
from silomark.engines.flare.kits import MAX_SITES, require_flare
from silomark.errors import FileError, NetworkError, StudyError, nearest
from silomark.federation.vault import Vault
from silomark.files import StrPath, write_atomic
from silomark.identity import Roster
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
from silomark.jobs.preparing import prepare_built
from silomark.jobs.run_folder import RunFolder
from silomark.models.weights import Weights, digest, read_model, write_model
from silomark.study.loading import load_study, parse_section
from silomark.study.settings import Study
from silomark.study.writing import study_text
from silomark.wire import Record


class _Register(Record):
    """The requests that stand approved, and the charter that was last issued."""

    version: Literal[1] = 1
    requests: tuple[Request, ...] = ()
    charter: Charter | None = None


class Issued(BaseModel):
    fingerprint: str
    study_hash: str
    approvals: dict[str, str]
    """The file to send to each site."""
    notes: list[str]


@dataclass(frozen=True)
class CoordinatorFolder(PartyFolder):
    @property
    def run(self) -> RunFolder:
        return RunFolder(self.root)

    @property
    def draft(self) -> Path:
        return self.root / "study.toml"

    @property
    def identity(self) -> Path:
        return self.root / "coordinator" / "identity.key"

    @property
    def register_file(self) -> Path:
        return self.root / "coordinator" / "register.json"

    def register(self) -> _Register:
        if not self.register_file.exists():
            raise FileError(
                f"{self.root} is not a coordinator's folder. Make one with: "
                "silomark coordinator open"
            )
        return _Register.read(self.register_file, "a register of sites")

    @property
    def has_begun(self) -> bool:
        return any(path.exists() for path in (self.run.checkpoint, self.run.fixed, self.run.report))


def open_study(study: Study | StrPath, out: StrPath, *, host: str, port: int = 8002) -> Path:
    """Make a coordinator's folder, and return the invitation to send to each site.

    `host` is this machine's name or address as the sites reach it.
    """
    study = study if isinstance(study, Study) else load_study(study)
    if (
        not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9.-]{0,62}[A-Za-z0-9])?", host)
        or not 0 < port < 65536
    ):
        raise NetworkError("Give --host a name or an IPv4 address, and --port a port's number.")
    require_flare()
    with new_folder(Path(out).absolute()) as root:
        folder = CoordinatorFolder(root)
        invitation = Invitation(
            owner=study.owner,
            host=host,
            port=port,
            authority=folder.kits.found(host, port),
            coordinator=Vault(folder.identity).identity.public,
            data=study.data,
        )
        write_atomic(folder.invitation_file, invitation.model_dump_json(indent=1).encode())
        write_atomic(folder.draft, study_text(_for_sites(study, [*study.sites]), {}).encode())
        write_atomic(folder.register_file, _Register().model_dump_json().encode())
    return CoordinatorFolder(Path(out)).invitation_file


def approve_sites(
    folder: StrPath, requests: Sequence[StrPath] = (), *, force: bool = False
) -> Issued:
    """Add these sites to the roster, and issue a new approval to every site on it.

    `force` lets a request replace one from a site of the same name with other keys.
    """
    home = CoordinatorFolder(Path(folder).absolute())
    home.register()
    with home.locked():
        members = {request.name: request for request in home.register().requests}
        for path in map(Path, requests):
            request = Request.read(path, "a site's request")
            if request.invitation != hash_of(home.invitation()):
                raise StudyError(f"{path} answers another invitation. Send the site this study's.")
            if members.get(request.name, request).identity != request.identity and not force:
                raise StudyError(
                    f"A site named '{request.name}' is on the roster with other keys. If it has "
                    "made a new folder, check that with its operator and pass --force."
                )
            members[request.name] = request
        return _issue(home, members)


def remove_site(folder: StrPath, name: str) -> Issued:
    """Take a site off the roster. The others then change their common key."""
    home = CoordinatorFolder(Path(folder).absolute())
    home.register()
    with home.locked():
        members = {request.name: request for request in home.register().requests}
        if members.pop(name, None) is None:
            raise StudyError(f"No site named '{name}' is on the roster.{nearest(name, members)}")
        issued = _issue(home, members)
        (home.root / "approvals" / f"{name}.approval").unlink(missing_ok=True)
        return issued


def _for_sites(study: Study, sites: Sequence[str]) -> Study:
    """Each site's own file says where its data is, so the study names no path."""
    settings = study.model_dump(exclude_unset=True, exclude={"privacy": {"ledgers"}})
    return parse_section(Study, settings | {"sites": dict.fromkeys(sites, "")}, "the study")


def _issue(home: CoordinatorFolder, members: Mapping[str, Request]) -> Issued:
    if len({request.identity for request in members.values()}) < len(members):
        raise StudyError("Two requests hold the same keys. Each site needs its own folder.")
    if len(members) > MAX_SITES:
        raise StudyError(f"A study across machines may have {MAX_SITES} sites. Approve fewer.")
    earlier = home.register().charter
    if earlier is not None and home.has_begun:
        study, shape = _for_sites(earlier.terms.study, [*members]), earlier.terms.shape
        start, notes = read_model(home.run.start)[0], ["Training has begun, so the settings stay."]
    else:
        study, shape, start, notes = _settle(home, members)
    terms = Terms(
        invitation=hash_of(home.invitation()),
        study_text=study_text(study, {}),
        shape=shape,
        start=digest(start),
    )
    roster = Roster(
        terms=hash_of(terms),
        members={name: members[name].identity for name in study.sites},
        number=earlier.roster.number if earlier else 1,
    )
    if earlier is not None and roster.fingerprint != earlier.roster.fingerprint:
        roster = Roster(terms=roster.terms, members=roster.members, number=roster.number + 1)
    signature = Vault(home.identity).identity.sign(Charter.statement(roster))
    charter = Charter(terms=terms, roster=roster, signature=signature)
    certificates = {
        name: home.kits.approve_site(certificate_name(request.identity), request.certificate)
        for name, request in members.items()
    }
    if not home.has_begun:
        home.run.key.unlink(missing_ok=True)  # It has marked nothing, and fits the old terms.
        write_model(home.run.start, start, {})
    paths = {name: home.root / "approvals" / f"{name}.approval" for name in study.sites}
    for name, path in paths.items():
        Approval(charter=charter, certificate=certificates[name]).write(path, start)
    register = _Register(requests=(*members.values(),), charter=charter)
    write_atomic(home.register_file, register.model_dump_json().encode())
    return Issued(
        fingerprint=spoken(roster.fingerprint),
        study_hash=terms.study_hash,
        approvals={name: str(path) for name, path in paths.items()},
        notes=notes,
    )


def _settle(
    home: CoordinatorFolder, members: Mapping[str, Request]
) -> tuple[Study, tuple[int, ...] | None, Weights, list[str]]:
    """Fill in the schema from the sites' descriptions, and build the starting model."""
    draft = load_study(home.draft)
    listed = [name for name in draft.sites if name in members]
    study = _for_sites(draft, [*dict.fromkeys([*listed, *members])])
    agreement = merge({name: members[name].description for name in study.sites}, study.data)
    schema, prepared = agreement.schema, prepare_built(study, agreement.schema, {})
    prepared.new_key()  # Refuses a model that cannot carry the mark.
    notes = [f"Left out '{name}': {why}." for name, why in agreement.left_out.items()]
    notes += [
        f"'{name}' is in the study, and has not asked yet."
        for name in draft.sites
        if name not in members
    ]
    model = study.model.model_copy(update={"kind": prepared.kind, "weights": None})
    agreed = prepared.study.model_copy(update={"data": schema.data, "model": model})
    shape = None if schema.form == "table" else schema.shape
    return agreed, shape, prepared.start, notes + prepared.notes
