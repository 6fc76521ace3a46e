"""The coordinator's half of each mode, by name."""

from collections.abc import Callable

from silomark.aggregation.base import CoordinatorSide
from silomark.aggregation.ckks.summing import CkksCoordinator
from silomark.aggregation.plain import PlainCoordinator
from silomark.aggregation.sharing.masked import MaskedCoordinator
from silomark.aggregation.sharing.shares import SharesCoordinator

_COORDINATOR_SIDES: dict[str, Callable[[], CoordinatorSide]] = {
    "masked": MaskedCoordinator,
    "shares": SharesCoordinator,
    "ckks": CkksCoordinator,
    "plain": PlainCoordinator,
}


def coordinator_side(mode: str) -> CoordinatorSide:
    return _COORDINATOR_SIDES[mode]()
