"""deploy/kubernetes.yaml agrees with the server. No cluster is involved."""

from pathlib import Path

import yaml

from stoker.api.app import OPEN_PATHS
from stoker.args.resolve import resolve
from stoker.supervisor.server import DEFAULT_SHUTDOWN_DELAY_SECONDS, DRAIN_GRACE_SECONDS

MANIFEST = Path(__file__).parents[2] / "deploy/kubernetes.yaml"


def test_the_flags_probes_and_times_fit_the_server(tmp_path):
    pod = next(yaml.safe_load_all(MANIFEST.read_text()))["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    (tmp_path / "keys").write_text("key")
    mount = container["volumeMounts"][0]["mountPath"]
    http = resolve([arg.replace(mount, str(tmp_path)) for arg in container["args"]], {}).config.http

    assert http.port == container["ports"][0]["containerPort"]
    assert (
        http.shutdown_timeout_seconds + DRAIN_GRACE_SECONDS < pod["terminationGracePeriodSeconds"]
    )
    for name in ("startupProbe", "livenessProbe", "readinessProbe"):
        assert container[name]["httpGet"]["path"] in OPEN_PATHS
    probe = container["readinessProbe"]
    assert probe["periodSeconds"] * probe["failureThreshold"] < DEFAULT_SHUTDOWN_DELAY_SECONDS
