"""Reads all of a study's sites, for a run on one machine."""

import os
import warnings
from concurrent.futures import ThreadPoolExecutor

from silomark.data.agreeing import Agreement, agree
from silomark.data.schema import Rows
from silomark.data.sources import Source, drop_unlabelled, encode, open_source
from silomark.study.settings import Study

_MOST_THREADS = 8


def read_sites(study: Study) -> tuple[Agreement, dict[str, Rows]]:
    def opened(site: str) -> tuple[Source, int]:
        source = open_source(study.sites[site], study.data)
        return source, drop_unlabelled(source)

    def encoded(site: str) -> Rows:
        source, unlabelled = sources.pop(site)  # Let go as soon as it is encoded.
        return encode(source, agreement.schema, labelled=True, unlabelled=unlabelled)

    threads = min(_MOST_THREADS, os.cpu_count() or 1)
    # Readers change the warning filters, which threads would otherwise leave changed.
    with warnings.catch_warnings(), ThreadPoolExecutor(threads) as pool:
        sources = dict(zip(study.sites, pool.map(opened, study.sites), strict=True))
        agreement = agree([source for source, _ in sources.values()], study.data)
        return agreement, dict(zip(study.sites, pool.map(encoded, study.sites), strict=True))
