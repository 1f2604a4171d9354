"""The whole service's metrics, for Prometheus. The only labels are a policy's name and a refusal's code."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from fastapi import Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from baton_client.errors import STATUS_BY_CODE
from baton_fleet.coordinator import Coordinator
from baton_fleet.meter import COUNTERS, HISTOGRAMS, REFUSALS
from baton_fleet.replicas import Load


def _capacity(loads: Sequence[Load]) -> float:
    return sum(load.capacity for load in loads if not load.draining)


def _headroom(loads: Sequence[Load]) -> float:
    return 1 - sum(load.demand for load in loads) / _capacity(loads) if _capacity(loads) else 0


_GAUGES: dict[str, tuple[str, Callable[[Sequence[Load]], float]]] = {
    "replicas": ("Those that take new robots.", lambda loads: sum(not load.draining for load in loads)),
    "draining_replicas": ("Those that are being replaced.", lambda loads: sum(load.draining for load in loads)),
    "sockets": ("Open sockets.", lambda loads: sum(load.sockets for load in loads)),
    "queued_calls": ("Calls waiting for an engine.", lambda loads: sum(load.queued for load in loads)),
    "capacity_calls_per_second": ("At the batch size that deadlines allow.", _capacity),
    "demand_calls_per_second": ("At the operator's local fractions.", lambda loads: sum(x.demand for x in loads)),
    "relief_calls_per_second": ("Demand that was moved to robots.", lambda loads: sum(x.relief for x in loads)),
    "headroom_ratio": ("1 - demand / capacity. Negative in an overload.", _headroom),
    "replica_memory_bytes": ("Of the largest.", lambda loads: max((x.memory_bytes for x in loads), default=0)),
}


@dataclass
class _Scrape:
    totals: Mapping[str, Mapping[str, float]]
    loads: Sequence[Load]

    def collect(self) -> Iterator[Metric]:
        for name, (text, measure) in _GAUGES.items():
            gauge = GaugeMetricFamily(f"baton_{name}", text, labels=["policy"])
            for policy in self.totals:
                gauge.add_metric([policy], measure([load for load in self.loads if load.policy == policy]))
            yield gauge
        for name, text in COUNTERS.items():
            counter = CounterMetricFamily(f"baton_{name}", text, labels=["policy"])
            for policy, totals in self.totals.items():
                counter.add_metric([policy], totals.get(name, 0))
            yield counter
        refusals = CounterMetricFamily(f"baton_{REFUSALS}", "Refused calls and sockets.", labels=["policy", "code"])
        for (policy, totals), code in itertools.product(self.totals.items(), STATUS_BY_CODE):
            refusals.add_metric([policy, code], totals.get(f"{REFUSALS}:{code}", 0))
        yield refusals
        for name, (text, bounds) in HISTOGRAMS.items():
            histogram, ends = HistogramMetricFamily(f"baton_{name}", text, labels=["policy"]), [*bounds, "+Inf"]
            for policy, totals in self.totals.items():
                counts = itertools.accumulate(totals.get(f"{name}:{end}", 0) for end in ends)
                histogram.add_metric(
                    [policy], list(zip(map(str, ends), counts, strict=True)), totals.get(f"{name}:sum", 0)
                )
            yield histogram


async def scrape(coordinator: Coordinator, policies: Sequence[str]) -> Response:
    totals = {policy: await coordinator.meter.totals(policy) for policy in policies}
    text = generate_latest(_Scrape(totals, await coordinator.replicas.loads()))
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)
