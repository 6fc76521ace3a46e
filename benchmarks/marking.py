"""The CPU time of marking an encrypted ResNet-18 once, by each method."""

import time

from threadpoolctl import threadpool_limits

from silomark.aggregation.ckks.secret import SiteKey
from silomark.aggregation.ckks.summing import CkksCoordinator
from silomark.models.layout import Layout
from silomark.models.weights import read_model
from silomark.models.zoo import ResNet18
from silomark.study.settings import WatermarkSettings
from silomark.watermark.additive import AdditiveMarker
from silomark.watermark.keygen import new_key
from silomark.watermark.projection import ProjectionMarker
from silomark.watermark.verdict import judge

weights = read_model(ResNet18(3, 10))[0]
site_key, coordinator = SiteKey.generate(), CkksCoordinator()
coordinator.accept_evaluation_keys(site_key.evaluation_keys(coordinator.rotations(256)))
threadpool_limits(1)
for method in ("additive", "projection"):
    layout, settings = Layout.of(weights), WatermarkSettings(method=method)
    key = new_key(weights, layout.matrices, settings, owner="Benchmark")
    if method == "additive":
        marker = AdditiveMarker(key, weights, rounds=1, strength=1.0)
        facts = {"round_number": 1, "shrinkage": 1.0, "boost": 0.0, "predicted": None}
    else:
        marker, facts = ProjectionMarker(key, settings.projection, strength=1.0), {}
        layout = layout.projecting(marker.tensor)
    total = coordinator.new_sum(layout)
    total.include(site_key.seal(weights, layout))
    began = time.process_time()
    marker.remark(total, **facts)
    seconds = time.process_time() - began
    verdict = judge(layout.unflatten(site_key.open(total.export(), layout)), key)
    print(
        f"{method}: {seconds:.2f} s for {key.size:,} weights, WDR {verdict.wdr} of {verdict.bits}"
    )
