"""The price of a call, as OpenRouter reports it among the usage."""

from decimal import Decimal
from typing import Any

from msgspec import Struct


class _CostDetails(Struct, gc=False):
    upstream_inference_cost: float | None = None


class Costed(Struct, gc=False):
    cost: Any = None
    cost_details: _CostDetails | None = None
    is_byok: bool | None = None

    def total_cost(self) -> Decimal | None:
        if type(self.cost) not in (int, float):
            return None
        # With the user's own upstream key, `cost` is only the router's fee.
        upstream = self.is_byok and self.cost_details and self.cost_details.upstream_inference_cost
        cost = Decimal(str(self.cost))
        return cost + Decimal(str(upstream)) if upstream and cost.is_finite() else cost
