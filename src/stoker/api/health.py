"""The handlers that report on the server: health probes, metrics, load and the page's status."""

import time

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from stoker import __version__
from stoker.api.context import ServingContext
from stoker.api.metrics.exporter import CONTENT_TYPE
from stoker.api.served_routes import list_model_routes
from stoker.api.wire import Json, json_response
from stoker.engine.engine import Engine
from stoker.engine.incidents import Incident, IncidentLog
from stoker.engine.stats import Histogram
from stoker.engine.stats_window import MAX_SAMPLES, SAMPLE_SECONDS
from stoker.ipc.model_info import ModelInfo

HISTORY_SECONDS = MAX_SAMPLES * SAMPLE_SECONDS


async def get_health(context: ServingContext, request: Request) -> Response:
    return Response(status_code=200 if context.engine.is_healthy else 503)


async def get_ready(context: ServingContext, request: Request) -> Response:
    engine = context.engine
    status = 200 if engine.is_ready else 503
    if reason := engine.training.not_ready_reason:
        return PlainTextResponse(reason, status)
    return Response(status_code=status)


async def get_version(context: ServingContext, request: Request) -> Response:
    return json_response({"version": __version__})


async def get_metrics(context: ServingContext, request: Request) -> Response:
    return Response(await request.state.exporter.render(), media_type=CONTENT_TYPE)


async def get_load(context: ServingContext, request: Request) -> Response:
    return json_response({"server_load": context.engine.num_unfinished_requests})


async def get_status(context: ServingContext, request: Request) -> Response:
    """Serve what the dashboard shows. The keys are private to page/live.js and page/main.js."""
    engine = context.engine
    stats = engine.stats
    incidents = engine.incidents
    worker = incidents.latest_replica
    running, waiting, kv_cache_usage = engine.queue_stats
    status = {
        "version": __version__,
        "model": context.config.served_model_names[0],
        "state": _state(engine),
        "plan": worker.plan if worker else None,
        "cache_tokens": worker.plan.kv_cache_tokens if worker else None,
        "pooling": _pooling(worker.model_info) if worker else None,
        "load": {"running": running, "waiting": waiting, "cache_usage": kv_cache_usage},
        "hit_rate": stats.prefix_cache_hit_rate,
        "store": stats.store_report,
        "store_hit_rate": stats.store_hit_rate,
        "requests": stats.finish_reasons,
        "first_token": _percentiles(stats.time_to_first_token),
        "between_tokens": _percentiles(stats.inter_token_latency),
        "queue_time": _percentiles(stats.queue_time),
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
    if engine.incidents.latest_replica is None:
        return "loading"
    if engine.is_stopping:
        return "stopping"
    if engine.training.not_ready_reason:
        return "paused"
    return "ready" if engine.is_ready else "recovering"


def _pooling(model_info: ModelInfo) -> Json | None:
    """What the page needs to try a pooling model. None for a model that generates."""
    if (info := model_info.pooling) is None:
        return None
    return {
        "tasks": info.tasks,
        "labels": info.labels,
        "output_size": info.output_size,
        "is_encoder": info.is_encoder,
        "prompts": list(info.prompts),
        "routes": list_model_routes(model_info),
    }


def _history(engine: Engine) -> list[Json]:
    """List the recent samples of throughput, in tokens a second, and of the queue."""
    now = time.monotonic()
    return [
        {
            "age": round(now - sample.end_time, 2),
            "prompt": round(sample.prompt_tokens / (sample.end_time - sample.start_time), 1),
            "generated": round(sample.generated_tokens / (sample.end_time - sample.start_time), 1),
            "finished": round(sample.num_finished / (sample.end_time - sample.start_time), 1),
            "running": sample.queue_stats.running,
            "waiting": sample.queue_stats.waiting,
        }
        for sample in engine.stats_window.samples
        if now - sample.end_time < HISTORY_SECONDS
    ]


def _workers(engine: Engine) -> list[Json]:
    now = time.monotonic()
    workers = []
    for index, (replica, since) in sorted(engine.incidents.replicas.items()):
        is_up = index in engine.live_replicas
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
        "resumed": incident.num_resumed,
        "convicted": incident.rejected_poison,
        "recovery_seconds": incident.recovery_seconds,
    }


def _last_recovery(incidents: IncidentLog) -> Json | None:
    """Describe the latest recovery by its age, since the browser's clock may differ from ours."""
    for incident in reversed(incidents.recent):
        if (seconds := incident.recovery_seconds) is not None:
            return {"age": time.time() - incident.time - seconds, "seconds": seconds}
    return None


def _percentiles(histogram: Histogram) -> Json | None:
    if values := sorted(histogram.recent):
        return {f"p{percent}": values[len(values) * percent // 100] for percent in (50, 95)}
    return None
