import argparse
from functools import partial
from pathlib import Path

from silomark.errors import require_extra

require_extra("yaml", "featurecloud")

from silomark.featurecloud import apps, protocol  # noqa: E402

parser = argparse.ArgumentParser(description="Run one of silomark's FeatureCloud apps.")
parser.add_argument("app", choices=apps.APPS)
parser.add_argument("--host", default="127.0.0.1")
parser.add_argument("--port", type=int, default=5000)
parser.add_argument("--input", type=Path, default=Path("/mnt/input"))
parser.add_argument("--output", type=Path, default=Path("/mnt/output"))
options = parser.parse_args()
app = partial(apps.run, options.app, options.input, options.output)
protocol.server((options.host, options.port), app).serve_forever()
