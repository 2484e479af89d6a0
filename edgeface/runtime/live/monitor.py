"""Prometheus metrics and the health check. Neither exposes a person's name or a camera's address."""

import json
import socket
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from threading import Thread
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from edgeface.bus.events import SourceHealth
from edgeface.common.errors import EdgefaceError, describe_error
from edgeface.storage.validation import escape_invalid_bytes

_STALL_TIMEOUT_SECONDS = 10.0  # The health check fails if the main loop sends no update for this long.
_STAGE_BUCKETS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)
_DELAY_BUCKETS = (0.02, 0.05, 0.1, 0.2, 0.5, 1, 1.5, 2, 5)


class ServiceMonitor(Collector):
    """Collects the metrics and health of a live run and, if `port` is given, serves them on loopback."""

    def __init__(self, port: int | None) -> None:
        self._sources: Sequence[SourceHealth] = ()
        self._is_storing, self._person_count, self._last_update_time = True, 0, -_STALL_TIMEOUT_SECONDS
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        create_histogram = partial(Histogram, namespace="edgeface", registry=self.registry)
        self.stage_histogram = create_histogram(
            "stage_seconds", "Time that a stage took", ["stage"], buckets=_STAGE_BUCKETS
        )
        self.delay_histogram = create_histogram(
            "delay_seconds", "From arrival to decision", ["source"], buckets=_DELAY_BUCKETS
        )
        self._server = self._start_server(port) if port else None

    def update_state(self, sources: Sequence[SourceHealth], is_storing: bool, person_count: int) -> None:
        self._sources = sources
        self._is_storing = is_storing
        self._person_count = person_count
        self._last_update_time = time.monotonic()

    def remove_source(self, source_name: str) -> None:
        self.delay_histogram.remove(escape_invalid_bytes(source_name))

    def check_health(self) -> tuple[bool, dict[str, object]]:
        """Return whether the service is at least partly operational, and the body of the health response."""
        sources = self._sources
        fatal_conditions = {
            "the service is starting, or stuck": time.monotonic() - self._last_update_time >= _STALL_TIMEOUT_SECONDS,
            "candidates cannot be stored": not self._is_storing,
            "no source is delivering video": bool(sources)
            and all(source.state not in ("started", "idle") for source in sources),
        }
        problems = [problem for problem, is_present in fatal_conditions.items() if is_present]
        is_operational = not problems
        problems += [
            f"{source.source}: {source.detail or source.state}"
            for source in sources
            if source.state in ("lost", "failed")
        ]
        status = "failing" if not is_operational else "degraded" if problems else "ok"
        return is_operational, {
            "status": status,
            "problems": problems,
            "sources": [asdict(source) for source in sources],
        }

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("edgeface_storing", "0 while candidates cannot be stored", self._is_storing)
        yield GaugeMetricFamily("edgeface_gallery_people", "People searched for", self._person_count)
        up_gauge = GaugeMetricFamily("edgeface_source_up", "1 while video is arriving", labels=["source"])
        rate_gauge = GaugeMetricFamily("edgeface_frame_rate", "Frames received a second", labels=["source"])
        frame_counter = CounterMetricFamily("edgeface_frames", "Frames received", labels=["source"])
        shed_counter = CounterMetricFamily(
            "edgeface_shed_frames", "Frames due for analysis and left out", labels=["source"]
        )
        restart_counter = CounterMetricFamily("edgeface_worker_restarts", "Workers replaced", labels=["source"])
        families: tuple[GaugeMetricFamily | CounterMetricFamily, ...] = (
            up_gauge,
            rate_gauge,
            frame_counter,
            shed_counter,
            restart_counter,
        )
        for source in self._sources:
            values = (source.state == "started", source.rate, source.frames, source.shed, source.restarts)
            for family, value in zip(families, values, strict=True):
                family.add_metric([escape_invalid_bytes(source.source)], value)
        yield from families

    def close(self) -> None:
        if self._server:
            server, thread = self._server
            server.should_exit = server.force_exit = True
            thread.join()

    def _start_server(self, port: int) -> tuple[Any, Thread]:
        """Start the HTTP server on a background thread, and return the server and the thread."""
        import uvicorn  # These imports are lazy because most runs do not serve metrics.
        from starlette.applications import Starlette
        from starlette.responses import Response
        from starlette.routing import Route

        def handle_metrics(_: object) -> Response:
            return Response(generate_latest(self.registry), media_type=CONTENT_TYPE_LATEST)

        def handle_health(_: object) -> Response:
            is_operational, body = self.check_health()
            return Response(json.dumps(body), 200 if is_operational else 503, media_type="application/json")

        try:
            listener = socket.create_server(("127.0.0.1", port))
        except OSError as error:
            raise EdgefaceError(f"cannot serve metrics on port {port}: {describe_error(error)}") from error
        app = Starlette(
            routes=[
                Route("/metrics", handle_metrics),
                Route("/health", handle_health),
                Route("/healthz", handle_health),
            ]
        )
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, log_level="critical", lifespan="off"))
        (thread := Thread(target=server.run, args=[[listener]], daemon=True)).start()
        return server, thread
