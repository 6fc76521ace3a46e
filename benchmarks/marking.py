"""The CPU time of marking an encrypted ResNet-18 once, by each method."""

import time

from studies import study
from threadpoolctl import threadpool_limits

from silomark.aggregation.ckks.secret import SiteKey
from silomark.aggregation.ckks.summing import CkksCoordinator
from silomark.models.layout import Layout
from silomark.models.weights import read_model
from silomark.models.zoo import ResNet18
from silomark.watermark.keygen import new_key
from silomark.watermark.study_marks import StudyMarks
from silomark.watermark.verdict import judge

weights = read_model(ResNet18(3, 10))[0]
site_key, coordinator = SiteKey.generate(), CkksCoordinator()
coordinator.accept_evaluation_keys(site_key.evaluation_keys(coordinator.rotations(256)))
threadpool_limits(1)
for method in ("additive", "projection"):
    plan = study(dict.fromkeys("abc", ""), watermark={"method": method, "fingerprints": False})
    layout = Layout.of(weights)
    key = new_key(weights, layout.matrices, plan.watermark, owner="Benchmark")
    marks = StudyMarks(plan, key, weights)
    layout = layout.projecting(key.projection.tensor) if key.projection else layout
    total = coordinator.new_sum(layout)
    total.include(site_key.seal(weights, layout))
    began = time.process_time()
    marks.remark(total, 1, {"a": 1}, last_marked=0, boost=0.0, predicted=None)
    seconds = time.process_time() - began
    verdict = judge(site_key.open(total.export(), layout), key)
    size = weights[key.projection.tensor].size if key.projection else key.size
    print(f"{method}: {seconds:.2f} s for {size:,} weights, marked {verdict.marked}")
