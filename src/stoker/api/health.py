"""The handlers that report on the server: health probes, metrics, load and the page's status."""

import time

from starlette.requests import Request
from starlette.responses import Response

from stoker import __version__
from stoker.api.metrics.exporter import CONTENT_TYPE
from stoker.api.service import Service
from stoker.api.wire import Json, json_response
from stoker.engine.engine import Engine
from stoker.engine.history import KEPT_SAMPLES, SAMPLE_SECONDS
from stoker.engine.incidents import Incident, Incidents
from stoker.engine.metrics import Histogram

HISTORY_SECONDS = KEPT_SAMPLES * SAMPLE_SECONDS


async def get_health(context: Service, request: Request) -> Response:
    return Response(status_code=200 if context.engine.healthy else 503)


async def get_ready(context: Service, request: Request) -> Response:
    return Response(status_code=200 if context.engine.ready else 503)


async def get_version(context: Service, request: Request) -> Response:
    return json_response({"version": __version__})


async def get_metrics(context: Service, request: Request) -> Response:
    return Response(await request.state.exporter.render(), media_type=CONTENT_TYPE)


async def get_load(context: Service, request: Request) -> Response:
    return json_response({"server_load": context.engine.live})


async def get_status(context: Service, request: Request) -> Response:
    """Serve what the dashboard shows. The keys are private to page/live.js and page/main.js."""
    engine = context.engine
    stats = engine.metrics
    incidents = engine.incidents
    worker = incidents.worker
    running, waiting, kv_cache_usage = engine.load
    status = {
        "version": __version__,
        "model": context.config.served_names[0],
        "state": _state(engine),
        "plan": worker.plan if worker else None,
        "cache_tokens": worker.plan.cache_tokens if worker else None,
        "load": {"running": running, "waiting": waiting, "cache_usage": kv_cache_usage},
        "hit_rate": stats.hit_rate,
        "store": stats.store,
        "store_hit_rate": stats.store_hit_rate,
        "requests": stats.endings,
        "first_token": _percentiles(stats.first_token),
        "between_tokens": _percentiles(stats.between_tokens),
        "history_seconds": HISTORY_SECONDS,
        "history": _history(engine),
        "workers": _workers(engine),
        "restarts": incidents.restarts.total(),
        "last_recovery": _last_recovery(incidents),
        "incidents": [_incident(incident) for incident in reversed(incidents.recent)],
    }
    response = json_response(status)
    response.headers["cache-control"] = "no-store"
    return response


def _state(engine: Engine) -> str:
    if engine.incidents.worker is None:
        return "loading"
    if not engine.healthy:
        return "stopping"
    return "ready" if engine.ready else "recovering"


def _history(engine: Engine) -> list[Json]:
    """List the recent samples of throughput, in tokens a second, and of the queue."""
    now = time.monotonic()
    return [
        {
            "age": round(now - sample.ended, 2),
            "prompt": round(sample.prompt_tokens / (sample.ended - sample.began), 1),
            "generated": round(sample.generated_tokens / (sample.ended - sample.began), 1),
            "running": sample.load.running,
            "waiting": sample.load.waiting,
        }
        for sample in engine.history.samples
        if now - sample.ended < HISTORY_SECONDS
    ]


def _workers(engine: Engine) -> list[Json]:
    now = time.monotonic()
    workers = []
    for index, (replica, since) in sorted(engine.incidents.replicas.items()):
        is_up = index in engine.replicas_up
        first_rank = index * len(replica.pids)
        for rank, pid in enumerate(replica.pids, first_rank):
            workers.append({"pid": pid, "rank": rank, "up": is_up, "seconds": now - since})
    return workers


def _incident(incident: Incident) -> Json:
    return {
        "time": incident.time,
        "kind": incident.kind,
        "pid": incident.pid,
        "rank": incident.rank,
        "replicas": incident.replicas,
        "resumed": incident.resumed,
        "convicted": incident.convicted,
        "recovery_seconds": incident.recovery_seconds,
    }


def _last_recovery(incidents: Incidents) -> Json | None:
    """Describe the latest recovery by its age, since the browser's clock may differ from ours."""
    for incident in reversed(incidents.recent):
        if (seconds := incident.recovery_seconds) is not None:
            return {"age": time.time() - incident.time - seconds, "seconds": seconds}
    return None


def _percentiles(histogram: Histogram) -> Json | None:
    if values := sorted(histogram.recent):
        return {f"p{percent}": values[len(values) * percent // 100] for percent in (50, 95)}
    return None
