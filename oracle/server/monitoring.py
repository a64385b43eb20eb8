"""What an operator sees: Prometheus metrics, and a log record for each call. Neither holds a secret or a tensor."""

import datetime
import json
import logging
from collections.abc import Callable

import prometheus_client as prometheus

log = logging.getLogger("zoracle.oracle")
log.addHandler(logging.NullHandler())

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, 60, 300)


def note(level: int, event: str, *, exc_info: bool = False, **fields: object) -> None:
    """A record whose `fields` attribute holds the fields. Its message quotes them, so that none can fake a line."""
    if log.isEnabledFor(level):
        log.log(level, "%s %r", event, fields, exc_info=exc_info, extra={"event": event, "fields": fields})


class JsonLines(logging.Formatter):
    """One JSON object for each record, whichever library made it."""

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.datetime.fromtimestamp(record.created, datetime.UTC).isoformat(timespec="milliseconds")
        event = getattr(record, "event", None) or record.getMessage()
        line = {"time": time, "level": record.levelname.lower(), "event": event, **getattr(record, "fields", {})}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


class Metrics:
    """Every label comes from a fixed list or from the owner's settings, so callers cannot add series."""

    def __init__(self, in_progress: Callable[[], int]) -> None:
        self.registry = registry = prometheus.CollectorRegistry()
        self.calls = prometheus.Counter(
            "zoracle_calls", "Calls that have ended.", ["method", "model", "outcome"], registry=registry
        )
        self.seconds = prometheus.Histogram(
            "zoracle_call_seconds", "How long calls took.", ["method"], buckets=_SECONDS, registry=registry
        )
        self.charged = prometheus.Counter(
            "zoracle_evaluations", "Evaluations charged, net of refunds.", ["model"], registry=registry
        )
        self.reloads = prometheus.Counter("zoracle_reloads", "Reloads.", ["outcome"], registry=registry)
        self.ledger_up = prometheus.Gauge("zoracle_ledger_up", "1 if a query can be charged.", registry=registry)
        prometheus.Gauge("zoracle_calls_in_progress", "The queue's depth.", registry=registry).set_function(in_progress)
        prometheus.ProcessCollector(registry=registry)
