"""OpenTelemetry metrics. They are labelled by limiter name, never by key."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from ._api.registry import Registry
from ._api.registry import registry as default_registry
from ._model.events import Event

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider

__all__ = ["instrument"]

_WAIT_BUCKETS = (0, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 3600)


def instrument(
    meter_provider: MeterProvider | None = None, registry: Registry | None = None
) -> Callable[[], None]:
    """Record decisions, seconds waited, pauses, store errors and the vendor's refusals.

    Returns a function to stop. The defaults are the global provider and `throttle.registry`.
    """
    try:
        from opentelemetry.metrics import get_meter
    except ImportError as error:
        raise ImportError(
            "throttle.otel needs the 'otel' extra: pip install opentelemetry-api",
            name="opentelemetry",
        ) from error
    meter = get_meter("throttle", meter_provider=meter_provider)
    decisions = meter.create_counter("throttle.decisions", "{call}", "Calls allowed or rejected")
    waits = meter.create_histogram(
        "throttle.wait.duration",
        "s",
        "Time that calls spent in line",
        explicit_bucket_boundaries_advisory=_WAIT_BUCKETS,
    )
    pauses = meter.create_counter("throttle.pauses", "{pause}", "Pauses of a key")
    errors = meter.create_counter("throttle.store.errors", "{error}", "Failed store operations")
    refusals = meter.create_counter("throttle.server.refusals", "{call}", "Refusals by the vendor")
    counters = {"paused": pauses, "store_error": errors, "refused_by_server": refusals}

    def record(event: Event) -> None:
        labels = {"throttle.limiter": event.name or ""}
        if event.kind in counters:
            counters[event.kind].add(1, labels)
        else:
            labels["throttle.decision"] = event.kind
            decisions.add(1, labels)
            waits.record(event.waited, labels)

    return (default_registry if registry is None else registry).subscribe(record)
