"""Keeps the owner key's record of which site received the model after which round."""

from collections.abc import Callable, Collection, Mapping

from silomark.study.settings import Study
from silomark.watermark.key import OwnerKey, Recipient


class Recipients:
    def __init__(
        self,
        key: OwnerKey | None,
        study: Study,
        draw: Callable[[int, Collection[str]], list[str]],
        keep_key: Callable[[OwnerKey], None],
    ) -> None:
        self._key = key if study.watermark.fingerprints else None
        self._study, self._draw, self._keep_key = study, draw, keep_key
        self.by_name = {site.name: site for site in key.sites} if key else {}

    def _planned(self) -> list[set[str]]:
        """A site gets a round's model if it is drawn for the next round, and the final one."""
        sites, rounds = self._study.sites, self._study.training.rounds
        return [*(set(self._draw(number, sites)) for number in range(2, rounds + 1)), set(sites)]

    def note(self, sites: Collection[str], after_round: int, rows: Mapping[str, int]) -> None:
        """The planned copies are all noted at once, so the key changes only if the plan does."""
        if self._key is None:
            return
        before = dict(self.by_name)
        if new := [site for site in rows if site not in self.by_name]:
            planned = list(enumerate(self._planned(), 1))
            for site in new:
                copies = "".join("01"[n >= after_round and site in to] for n, to in planned)
                self.by_name[site] = Recipient(name=site, copies=copies, rows=rows[site])
        for site in sites:
            copies = self.by_name[site].copies
            copies = f"{copies[: after_round - 1]}1{copies[after_round:]}"
            self.by_name[site] = self.by_name[site].model_copy(update={"copies": copies})
        if self.by_name != before:
            self._keep_key(self._key.remembering(list(self.by_name.values())))
