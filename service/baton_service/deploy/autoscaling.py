"""Scales a policy by its engines' load. Serve's own policy counts requests, and each socket is one."""

import math
from typing import Any

LOAD = "baton_load"
# Demand over capacity. A replica is added before elastic budgets set in, and removed only if the rest stay well short.
_ADD_ABOVE, _REMOVE_BELOW = 0.7, 0.5


def replicas_for_load(context: Any) -> tuple[int, dict[str, Any]]:
    loads, current = (context.aggregated_metrics or {}).get(LOAD, {}), context.target_num_replicas
    if len(loads) < context.current_num_replicas or not loads:  # one has not reported, so fewer may not be enough
        return max(current, math.ceil(sum(loads.values()) / _ADD_ABOVE)), {}
    needed, enough = (max(1, math.ceil(sum(loads.values()) / share)) for share in (_ADD_ABOVE, _REMOVE_BELOW))
    return max(needed, min(current, enough)), {}
