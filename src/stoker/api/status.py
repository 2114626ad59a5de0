"""What the page shows of the server. Its shape is the page's own, and may change with it."""

import time

from stoker import __version__
from stoker.api.wire import Json
from stoker.config import Config
from stoker.engine.engine import Engine
from stoker.engine.history import KEPT_SAMPLES, SAMPLE_SECONDS
from stoker.engine.incidents import Incidents
from stoker.engine.metrics import Histogram

HISTORY_SECONDS = KEPT_SAMPLES * SAMPLE_SECONDS


def status(config: Config, engine: Engine) -> Json:
    metrics, incidents, now = engine.metrics, engine.incidents, time.monotonic()
    worker, workers = incidents.worker, []
    for index, (replica, since) in sorted(incidents.replicas.items()):
        state = {"up": index in engine.replicas_up, "seconds": now - since}
        first = index * len(replica.pids)
        workers += [
            {"pid": pid, "rank": rank} | state for rank, pid in enumerate(replica.pids, first)
        ]
    return {
        "version": __version__,
        "model": config.served_names[0],
        "state": _state(engine),
        "plan": worker and worker.plan,
        "cache_tokens": worker and worker.plan.cache_tokens,
        "load": engine.load._asdict(),
        "hit_rate": metrics.hit_rate,
        "store": metrics.store,
        "store_hit_rate": metrics.store_hit_rate,
        "requests": metrics.endings,
        "first_token": _percentiles(metrics.first_token),
        "between_tokens": _percentiles(metrics.between_tokens),
        "history_seconds": HISTORY_SECONDS,
        "history": [
            {
                "age": round(now - sample.ended, 2),
                "prompt": round(sample.prompt_tokens / (sample.ended - sample.began), 1),
                "generated": round(sample.generated_tokens / (sample.ended - sample.began), 1),
                "running": sample.load.running,
                "waiting": sample.load.waiting,
            }
            for sample in engine.history.samples
            if now - sample.ended < HISTORY_SECONDS
        ],
        "workers": workers,
        "restarts": incidents.restarts.total(),
        "last_recovery": _last_recovery(incidents),
        "incidents": list(reversed(incidents.recent)),
    }


def _state(engine: Engine) -> str:
    if engine.incidents.worker is None:
        return "loading"
    if not engine.healthy:
        return "stopping"
    return "ready" if engine.ready else "recovering"


def _last_recovery(incidents: Incidents) -> Json | None:
    """With its age, since a browser's clock may differ from ours."""
    for incident in reversed(incidents.recent):
        if (seconds := incident.recovery_seconds) is not None:
            return {"age": time.time() - incident.time - seconds, "seconds": seconds}
    return None


def _percentiles(histogram: Histogram) -> Json | None:
    if values := sorted(histogram.recent):
        return {f"p{rank}": values[len(values) * rank // 100] for rank in (50, 95)}
    return None
