"""A run's folder: what lies where, and how a run is started over or carried on."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from silomark.errors import FileError
from silomark.federation.coordinator import Duties
from silomark.files import exclusive, explained, read_bounded, sweep_partials, write_atomic
from silomark.jobs.keys import remember_recipients
from silomark.watermark.key import OwnerKey

RELEASED = "released.safetensors"
_SITE_FILES = (
    "inputs.sha256",
    "site.key",
    RELEASED,
    "model.safetensors",
    "report.html",
    "report.json",
)


@dataclass(frozen=True)
class RunFolder:
    root: Path

    @property
    def report(self) -> Path:
        return self.root / "report.json"

    @property
    def page(self) -> Path:
        return self.root / "report.html"

    @property
    def commitment(self) -> Path:
        return self.root / "commitment.txt"

    @property
    def key(self) -> Path:
        return self.root / "coordinator" / "owner.key"

    @property
    def start(self) -> Path:
        return self.root / "coordinator" / "start.safetensors"

    @property
    def checkpoint(self) -> Path:
        return self.root / "coordinator" / "checkpoint.bin"

    @property
    def fixed(self) -> Path:
        return self.root / "coordinator" / "fixed.json"

    def duties(self) -> Duties:
        def keep_key(updated: OwnerKey) -> None:
            remember_recipients(self.key, updated.recipients)

        return Duties(self.checkpoint, self.fixed, keep_key)

    def site(self, name: str) -> Path:
        return self.root / "sites" / name

    def site_key(self, name: str) -> Path:
        return self.site(name) / "site.key"

    def model(self, name: str) -> Path:
        return self.site(name) / "model.safetensors"

    def _at_sites(self, name: str) -> list[Path]:
        return list(self.root.glob(f"sites/*/{name}"))

    def _files(self) -> list[Path]:
        """In an order that is safe to delete in: at no point do the rest look like a whole run."""
        own = [self.checkpoint, self.fixed, self.report, self.page, self.commitment]
        own += [self.key, self.start, *self._at_sites("local.key")]
        at_sites = [path for name in reversed(_SITE_FILES) for path in self._at_sites(name)]
        return [path for path in own + at_sites if path.exists()]

    def refuse_used(self) -> None:
        if found := self._files():
            raise FileError(
                f"{found[0]} already exists. Choose another folder, carry on with --resume, "
                "or start again with --force."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        with explained("write", self.root):
            self.root.mkdir(parents=True, exist_ok=True)
        with exclusive(self.root / ".lock", str(self.root)):
            sweep_partials(self.root)
            yield

    def clear(self) -> None:
        """Remove a run's own files. Its key is kept: models that it marked may live on."""
        with explained("clear", self.root):
            for path in self._files():
                if path.name in (self.key.name, "local.key"):
                    tag = hashlib.sha256(path.read_bytes()).hexdigest()[:8]
                    path.rename(path.with_name(f"replaced-{tag}.key"))
                else:
                    path.unlink()

    def pin_inputs(self, digests: dict[str, str]) -> None:
        """Record each site's study and data, or check that they are still those recorded."""
        recorded = {path.parent.name: path for path in self._at_sites("inputs.sha256")}
        for site, path in recorded.items():
            if read_bounded(path, 1024, "a hash").decode("ascii", "replace") != digests.get(site):
                raise FileError(
                    f"The study, or the data of site '{site}', has changed since the run in "
                    f"{self.root} began. Undo the change, or start again with --force."
                )
        for site in digests.keys() - recorded.keys():
            write_atomic(self.site(site) / "inputs.sha256", digests[site].encode())

    def forget_secrets(self) -> None:
        """Once the common key is gone, no recorded message can ever be opened."""
        for path in (
            self.checkpoint,
            self.fixed,
            *self._at_sites("site.key"),
            *self._at_sites(RELEASED),
        ):
            path.unlink(missing_ok=True)
