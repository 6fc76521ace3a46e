"""One site's CPU time and upload in a round of `masked`, beside Flower's SecAgg+.

Needs `pip install flwr`. Flower's four client stages are called directly, with its default
ranges and every other site as a neighbour. Ours also opens its copy and reads the pilot.
"""

import argparse
import time
from contextlib import suppress
from importlib import import_module

from flwr.common import ndarrays_to_parameters
from idle import idle_study
from round import MODELS
from threadpoolctl import threadpool_limits

from silomark.engines.local import local_engine
from silomark.federation.coordinator import Coordinator
from silomark.models.weights import read_model

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--sites", type=int, nargs="+", default=[5, 20])
parser.add_argument("--model", choices=MODELS, default="resnet18")
options = parser.parse_args()
flower = import_module("flwr.client.mod.secure_aggregation.secaggplus_mod")


class Timed:
    def __init__(self, site):
        self.site, self.seconds, self.sent = site, 0.0, 0

    def handle(self, request):
        request, began = list(request), time.process_time()
        reply = list(self.site.handle(request))
        self.seconds += time.process_time() - began
        self.sent += sum(map(len, reply))
        return iter(reply)


def ours(weights, count):
    plan, key, sites = idle_study(weights, count)
    sites["site-0"] = timed = Timed(sites["site-0"])

    def on_round(progress):
        if progress.rounds_done == 2:
            raise StopIteration
        timed.seconds = timed.sent = 0

    with local_engine(sites, 1) as transport, suppress(StopIteration):
        Coordinator(plan, weights, key, transport).run(on_round)
    return timed.seconds, timed.sent


def theirs(weights, count):
    states, spent = [flower.SecAggPlusState(nid=number) for number in range(count)], []
    settings = {"sample_num": count, "share_num": count, "threshold": 2 * count // 3 + 1}
    settings |= {"clipping_range": 8.0, "target_range": 2**22, "mod_range": 2**32}

    def stage(function, state, *arguments):
        began = time.process_time()
        result = function(state, *arguments)
        spent.append((time.process_time() - began) * (state.nid == 0))
        return result

    keys = {
        str(state.nid): list(stage(flower._setup, state, settings | {"max_weight": 1000}).values())
        for state in states
    }
    dealt = [stage(flower._share_keys, state, keys) for state in states]
    relayed = {"srcs": list(range(1, count)), "ctxts": [one["ctxts"][0] for one in dealt[1:]]}
    update = ndarrays_to_parameters([array.reshape(-1) for array in weights.values()])
    masked = stage(flower._collect_masked_vectors, states[0], relayed, 100, update)
    stage(flower._unmask, states[0], {"active_nids": list(range(count)), "dead_nids": []})
    return sum(spent), sum(map(len, masked["masked_params"]))


threadpool_limits(1)
weights = read_model(MODELS[options.model]())[0]
values = sum(array.size for array in weights.values())
for count in options.sites:
    for side in (ours, theirs):
        seconds, sent = side(weights, count)
        print(f"{count} sites, {side.__name__}: {seconds:.3f} s, {sent / values:.3f} B a value")
