"""Encryption, the watermark and fingerprints for an existing Flower app."""

from silomark.errors import require_extra

require_extra("flwr", "flower")

from silomark.flower.mod import Mod  # noqa: E402
from silomark.flower.strategy import FedAvg  # noqa: E402

__all__ = ["FedAvg", "Mod"]
