"""Fetching image URLs. Each leads to a mock on loopback, or to a file that the test made."""

import os
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from stoker.multimodal.fetch.connector import MAX_FILE_BYTES
from stoker.multimodal.fetch.url_policy import is_public
from tests.support.images import encoded, noise, part, question
from tests.support.server import Server, wait_until

CHAT = "/v1/chat/completions"
IMAGE = encoded(noise(20, 20))


class Site(BaseHTTPRequestHandler):
    """A mock web site whose path chooses an image, a redirect, an error or a stall."""

    def do_GET(self):
        self.server.seen.append(self.path)
        path, _, query = self.path.partition("?")
        if path == "/stall":
            self.server.resume.wait(60)
        self.send_response({"/to": 302, "/loop": 302, "/gone": 404}.get(path, 200))
        self.send_header("Location", unquote(query) if path == "/to" else self.path)
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(bytes(MAX_FILE_BYTES + 1) if path == "/vast" else IMAGE)

    def log_message(self, *_):
        pass


@contextmanager
def hosting():
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as site:
        site.seen = []
        site.resume = threading.Event()
        site.host = f"127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield site
        finally:
            site.resume.set()
            site.shutdown()


@pytest.fixture(scope="module")
def site():
    with hosting() as running:
        yield running


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    (inside := root / "allowed").mkdir()
    (inside / "a b.png").write_bytes(IMAGE)
    (root / "allowed.png").write_bytes(IMAGE)
    (inside / "link.png").symlink_to(root / "allowed.png")
    os.mkfifo(inside / "pipe.png")
    return inside


@pytest.fixture(scope="module")
def served(tiny, site, directory):
    flags = "--allowed-media-domains", site.host, "--allowed-local-media-path", directory
    with Server(tiny("gemma3"), *flags) as server:
        yield server


def refusal(server, url):
    response = server.post(CHAT, question(part(url)))
    assert response.status == 400
    return response.json["error"]["message"]


def test_every_source_gives_the_same_answer(served, site, directory):
    urls = [f"http://{site.host}/a.png", f"http://{site.host}/to?/a.png"]
    urls += [(directory / "a b.png").as_uri()]
    expected = served.ask(CHAT, question(part(IMAGE)))["choices"]
    for url in urls:
        assert served.ask(CHAT, question(part(url)))["choices"] == expected


@pytest.mark.parametrize(
    ("path", "message"), [("gone", "answered 404"), ("loop", "redirects"), ("vast", "20 MiB")]
)
def test_a_bad_reply_is_named_and_the_url_is_not(served, site, path, message):
    message = refusal(served, f"http://{site.host}/{path}?secret")
    assert message in message
    assert "secret" not in message + served.log


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("../allowed.png", "outside"),
        ("%2e%2e/allowed.png", "outside"),
        ("link.png", "outside"),
        ("../missing.png", "outside"),
        ("missing.png", "No such file"),
        ("pipe.png", "not a regular file"),
    ],
)
def test_only_files_in_the_directory_are_read(served, directory, name, message):
    assert message in refusal(served, f"{directory.as_uri()}/{name}")


def test_a_host_that_is_not_named_is_not_reached_even_by_a_redirect(served, site, directory):
    with hosting() as other:
        for url in (f"http://{other.host}/", f"http://{site.host}/to?http://{other.host}/"):
            assert "not an allowed host" in refusal(served, url)
        assert not other.seen
    assert "not valid HTTP" in refusal(served, f"http://{site.host}/to?{directory.as_uri()}/a")


def test_by_default_no_private_address_is_reached_and_a_text_model_fetches_nothing(tiny, server):
    with hosting() as site, Server(tiny("gemma3")) as default:
        for host in (site.host, f"localhost:{site.server_port}"):
            assert "not public" in refusal(default, f"http://{host}/a.png")
        assert "'image_url'" in refusal(server, f"http://{site.host}/a.png")
        assert not site.seen


def test_stalled_urls_do_not_delay_other_requests(served, site):
    stalled = question(part(f"http://{site.host}/stall"))
    with ThreadPoolExecutor(20) as pool:
        waiting = [pool.submit(served.ask, CHAT, stalled) for _ in range(20)]
        wait_until(lambda: site.seen.count("/stall") == 20)
        expected = served.ask(CHAT, question(part(f"http://{site.host}/a.png")))["choices"]
        assert not any(each.done() for each in waiting)
        site.resume.set()
        assert all(each.result()["choices"] == expected for each in waiting)


def test_fetches_leave_the_reserve_of_open_files_and_no_url_is_blamed(served, site):
    api_server = served.child("api")
    soft, hard = api_server.rlimit(resource.RLIMIT_NOFILE)
    stalled = question(*[part(f"http://{site.host}/stall")] * 8)
    site.resume.clear()
    # Room for the request's connection, and for a few of its fetches.
    api_server.rlimit(resource.RLIMIT_NOFILE, ((api_server.num_fds() + 4) * 3 // 2, hard))
    try:
        response = served.post(CHAT, stalled)
    finally:
        api_server.rlimit(resource.RLIMIT_NOFILE, (soft, hard))
        site.resume.set()
    assert response.status == 503
    assert "limit of open files" in response.json["error"]["message"]
    assert "New connections are being refused" not in served.log


def test_which_addresses_are_public():
    """Only classifies the addresses. Nothing connects to them."""
    private = "10.0.0.1 169.254.0.1 100.64.0.1 0.0.0.0 224.0.0.1 ::1 fd00::1 ::ffff:10.0.0.1"
    assert not any(map(is_public, [*private.split(), "64:ff9b::a00:1", "2002:a00:1::"]))
    assert all(map(is_public, ["11.0.0.1", "2600::1", "::ffff:11.0.0.1"]))
