"""A federation in one process, over a wire that records everything and can be made to fail."""

import json
from dataclasses import replace

from silomark.errors import ProtocolError
from silomark.federation import messages
from silomark.federation.coordinator import Coordinator, Duties
from silomark.federation.site import Site
from silomark.federation.vault import Vault, roster_of
from silomark.jobs.preparing import prepare_study
from silomark.jobs.rehearsing import one_thread
from silomark.wire import header_name, header_text


def headers(frames):
    texts = (text.partition(" ") for frame in frames if (text := header_text(frame)))
    return [(name, json.loads(fields)) for name, _, fields in texts]


class Wire:
    """`meddle` gets each site, step and reply, and returns the replies that arrive instead."""

    def __init__(self, sites):
        self.sites, self.log, self.away = sites, [], set()
        self.meddle = lambda site, step, reply: [reply]
        self.forge = lambda site, step, request: request

    def reachable(self, sites, *, patient):
        return [site for site in sites if site not in self.away]

    def exchange(self, sites, request_for):
        for site in sites:
            request = list(request_for(site))
            if site in self.away:
                continue
            step = header_name(request[1])
            try:
                reply = list(self.sites[site].handle(self.forge(site, step, request)))
            except ProtocolError as error:
                self.refusal, reply = str(error), [messages.Refused().frame()]
            self.log.append((site, request, reply))
            for arrived in self.meddle(site, step, reply):
                yield site, iter(arrived)

    @property
    def requests(self):
        return [frame for _, request, _ in self.log for frame in request]

    @property
    def replies(self):
        return [frame for _, _, reply in self.log for frame in reply]


class Federation(Wire):
    def __init__(self, study, folder=None):
        super().__init__({})
        self.prepared, self.outcomes = prepare_study(study), {}
        self.key = self.prepared.new_key()
        self.vaults = {site: Vault() for site in study.sites}
        paths = (folder / "checkpoint.bin", folder / "fixed.json") if folder else (None, None)
        self.duties = Duties(*paths, keep_key=lambda key: setattr(self, "key", key))
        self.enrol(study.sites)

    def enrol(self, sites):
        """Put exactly these sites on a new roster, and start them again."""
        plan = self.prepared.plan(roster_of("", {site: self.vaults[site] for site in sites}))
        listed = plan.study.model_copy(update={"sites": dict.fromkeys(sites)})
        self.plan = replace(plan, study=listed)
        for site in sites:
            self.restart(site)

    def restart(self, site):
        def keep(outcome):
            self.outcomes[site] = outcome.weights

        learner, start = self.prepared.learner(site), self.prepared.start
        self.sites[site] = Site(self.plan, self.vaults[site], learner, start, keep)

    def run(self, on_round=lambda _: None, **duties):
        duties = replace(self.duties, **duties)
        self.coordinator = Coordinator(self.plan, self.prepared.start, self.key, self, duties)
        with one_thread():
            return self.coordinator.run(on_round)
