"""A real server in its own processes, and a plain client for it."""

import http.client
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import openai
import psutil

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
JSON = {"Content-Type": "application/json"}
STOKER = [sys.executable, "-m", "stoker"]
# The module that each kind of the supervisor's children runs.
CHILD_MODULES = {
    "api": "stoker.api.server",
    "weight holder": "stoker.worker.weight_holder",
    "store": "stoker.kv_store.process",
    "event publisher": "stoker.kv_events.process",
}


class Response(NamedTuple):
    """An HTTP response that has been read whole."""

    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text, parse_constant=_reject_constant)

    @property
    def events(self):
        """The data of each server-sent event before the final `[DONE]`."""
        *events, done = [line[6:] for line in self.text.split("\n\n") if line.startswith("data: ")]
        assert done == "[DONE]"
        return [json.loads(event, parse_constant=_reject_constant) for event in events]


def _reject_constant(constant):
    raise AssertionError(f"{constant} is not JSON")


def wait_until(condition, seconds=60):
    """Poll `condition`, and return its first true result."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def in_parallel(work, items):
    """Map `work` over the items, with a thread for each."""
    items = list(items)
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(work, items))


def clean_environment():
    """This process's environment without the variables that configure a server."""
    return {k: v for k, v in os.environ.items() if not k.startswith(("VLLM_", "STOKER_"))}


def _is_log_relay_idle(pid):
    """Whether the log relay's threads all sleep, which means that its pipe is empty."""
    with suppress(OSError):
        threads = [path for path in Path(f"/proc/{pid}/task").iterdir() if path.name != str(pid)]
        # Look three times, since a thread may pass its work to one that was already checked.
        for thread in threads * 3:
            if (thread / "stat").read_text().rpartition(")")[2].split()[0] in "RD":
                return False
    return True


class Server:
    """`stoker serve` on a free port of loopback, serving its model under the name "m".

    `log` is a file descriptor for its output. A test that passes one reads the output itself, and
    so cannot `wait` for the server to be ready.
    """

    def __init__(self, model, *flags, env=None, command=(*STOKER, "serve"), wait=True, log=None):
        self._directory = tempfile.TemporaryDirectory()
        self._log = Path(self._directory.name) / "log"
        flags = [str(model), "--port", "0", "--served-model-name", "m", *map(str, flags)]
        environment = clean_environment() | {"XDG_STATE_HOME": self._directory.name}
        # Tests run side by side, and one's spinning threads would slow the other.
        environment |= {"OMP_NUM_THREADS": "1"} | (env or {})
        with self._log.open("w") as file:
            out = log or file
            self.process = subprocess.Popen(
                [*command, *flags], stdout=out, stderr=out, env=environment, start_new_session=True
            )
        try:
            if wait:
                self.wait_ready()
        except BaseException:
            self.stop()
            raise

    def __enter__(self):
        return self

    def __exit__(self, _kind, error, _trace):
        if error:
            error.add_note(f"The server's log ends:\n{self.log[-4000:]}")
        self.stop()

    @property
    def log(self):
        """All that has been logged so far. Waits for the log relay to write what it holds."""
        deadline = time.monotonic() + 2
        while not _is_log_relay_idle(self.process.pid) and time.monotonic() < deadline:
            time.sleep(0.002)
        return self._log.read_text()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def wait_ready(self):
        wait_until(lambda: "Ready in" in self.log or self.process.poll() is not None, 200)
        assert self.process.poll() is None, self.log
        found = re.search(r"Ready .*?://[\d.]+:(\d+)", self.log)
        self.port = int(found[1]) if found else None

    def stop(self):
        self.process.kill()
        self.process.wait()
        self._directory.cleanup()

    def children(self, kind):
        """The supervisor's live children of one kind in `CHILD_MODULES`."""
        found = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.Error):
                if CHILD_MODULES[kind] in child.cmdline():
                    found.append(child)
        return found

    def child(self, kind):
        """The first live child of that kind, or None."""
        return next(iter(self.children(kind)), None)

    @property
    def worker(self):
        """The process of the newest worker."""
        return psutil.Process(int(re.findall(r"worker is pid (\d+)", self.log)[-1]))

    def rank(self, number):
        """The process of that rank's newest worker."""
        return psutil.Process(int(re.findall(rf"rank {number} is pid (\d+)", self.log)[-1]))

    @contextmanager
    def recovering(self):
        """At the end of the block, wait for the recovery from a failure that it caused."""
        recoveries = self.log.count("Serving again")
        yield
        wait_until(lambda: self.log.count("Serving again") > recoveries)

    def kill_worker(self):
        """Kill the worker, and wait until a new one serves."""
        with self.recovering():
            self.worker.kill()

    def crash_worker(self):
        """Like `kill_worker`, but the new one starts with an empty KV cache."""
        with self.recovering():
            self.worker.send_signal(signal.SIGSEGV)

    def client(self, key="none"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=120)

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)

    def request(self, method, path, body=None, headers=JSON, connection=None):
        data = body if body is None or isinstance(body, str | bytes) else json.dumps(body)
        with closing(connection or self.connect()) as connection:
            connection.request(method, path, data, headers)
            response = connection.getresponse()
            return Response(response.status, response.headers, response.read().decode())

    def get(self, path, **options):
        return self.request("GET", path, **options)

    def post(self, path, body, **options):
        return self.request("POST", path, body, **options)

    def ask(self, path, body):
        """Post a request that must succeed, and return its JSON or its stream's events."""
        response = self.post(path, body)
        assert response.status == 200, response.text
        return response.events if body.get("stream") else response.json

    def complete(self, prompt, **fields):
        """Request a completion, and return its first choice with token ids."""
        body = {"prompt": prompt, "return_token_ids": True} | fields
        return self.ask(COMPLETIONS, body)["choices"][0]

    def open_stream(self, prompt, **fields):
        """Start a streamed completion, and return the connection and the unread response."""
        connection = self.connect()
        body = {"prompt": prompt, "stream": True} | fields
        connection.request("POST", COMPLETIONS, json.dumps(body), JSON)
        response = connection.getresponse()
        assert response.status == 200, response.read()
        return connection, response


def fail_to_start(model, *flags, **options):
    """Start a server that must fail, and return its exit status and its log."""
    with Server(model, *flags, wait=False, **options) as server:
        return server.process.wait(60), server.log
