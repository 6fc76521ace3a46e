"""Reads all of a study's sites, for a run on one machine."""

from silomark.data.agreeing import Agreement, agree
from silomark.data.schema import Rows
from silomark.data.sources import drop_unlabelled, encode, open_source
from silomark.study.settings import Study


def read_sites(study: Study) -> tuple[Agreement, dict[str, Rows]]:
    sources = {site: open_source(path, study.data) for site, path in study.sites.items()}
    unlabelled = {site: drop_unlabelled(source) for site, source in sources.items()}
    agreement = agree(list(sources.values()), study.data)
    # Each source is let go as soon as it is encoded.
    return agreement, {
        site: encode(
            sources.pop(site), agreement.schema, labelled=True, unlabelled=unlabelled[site]
        )
        for site in study.sites
    }
