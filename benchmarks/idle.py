"""Real coordinators and sites that skip training, so that only the protocol is timed."""

from studies import study

from silomark.federation.plan import Plan
from silomark.federation.site import Site
from silomark.federation.vault import Vault, roster_of
from silomark.models.layout import Layout
from silomark.training.metrics import Metrics
from silomark.watermark.keygen import new_key


class IdleLearner:
    rows = 100

    def __init__(self, site, weights):
        self.site, self._weights = site, weights

    def weights(self):
        return self._weights

    def released_counts(self, tally, final):
        return [0] * tally.length

    def pooled_metrics(self, tally, counts, final):
        return Metrics()

    adopt = rehearse = load = train = lambda self, _: None


def idle_study(weights, sites, **settings):
    """Returns the plan, the owner key and the sites."""
    vaults = {f"site-{number}": Vault() for number in range(sites)}
    shared, layout = study(dict.fromkeys(vaults, ""), **settings), Layout.of(weights)
    plan = Plan(shared, roster_of("", vaults), layout, None, classes=2)
    key = new_key(weights, layout.matrices, shared.watermark, owner="Benchmark")
    parties = {
        site: Site(plan, vault, IdleLearner(site, weights), weights, lambda _: None)
        for site, vault in vaults.items()
    }
    return plan, key if shared.watermark.enabled else None, parties
