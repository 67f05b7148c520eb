"""The price of a call, as OpenRouter reports it among the usage."""

from decimal import Decimal
from typing import Any

from spectre_adapters.http import Counts


class _CostDetails(Counts, gc=False):
    upstream_inference_cost: float | None = None


class Costed(Counts, gc=False):
    cost: Any = None
    cost_details: _CostDetails | None = None
    is_byok: bool | None = None

    def total_cost(self) -> Decimal | None:
        if not isinstance(self.cost, int | float) or isinstance(self.cost, bool):
            return None
        # With the user's own upstream key, `cost` is only the router's fee.
        upstream = self.is_byok and self.cost_details and self.cost_details.upstream_inference_cost
        cost = Decimal(repr(self.cost))
        return cost + Decimal(str(upstream)) if upstream and cost.is_finite() else cost
