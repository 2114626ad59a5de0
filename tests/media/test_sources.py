"""URLs of images. Every one leads to a mock on loopback, or to a file that the test made."""

import os
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from stoker.media.addresses import is_public
from stoker.media.sources import MAX_FILE_BYTES
from tests.support.pictures import encoded, noise, part, question
from tests.support.server import Server, wait_until

CHAT = "/v1/chat/completions"
IMAGE = encoded(noise(20, 20))


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.path)
        path, _, query = self.path.partition("?")
        if path == "/stall":
            self.server.go_on.wait(60)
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
        site.seen, site.go_on = [], threading.Event()
        site.host = f"127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield site
        finally:
            site.go_on.set()
            site.shutdown()


@pytest.fixture(scope="module")
def site():
    with hosting() as running:
        yield running


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    (inside := root / "allowed").mkdir()
    (inside / "a b.png").write_bytes(IMAGE)
    (root / "allowed.png").write_bytes(IMAGE)
    (inside / "link.png").symlink_to(root / "allowed.png")
    os.mkfifo(inside / "pipe.png")
    return inside


@pytest.fixture(scope="module")
def served(tiny, site, folder):
    flags = "--allowed-media-domains", site.host, "--allowed-local-media-path", folder
    with Server(tiny("gemma3"), *flags) as server:
        yield server


def refusal(server, url):
    response = server.post(CHAT, question(part(url)))
    assert response.status == 400
    return response.json["error"]["message"]


def test_every_source_gives_the_same_answer(served, site, folder):
    urls = [f"http://{site.host}/a.png", f"http://{site.host}/to?/a.png"]
    urls += [(folder / "a b.png").as_uri()]
    expected = served.ask(CHAT, question(part(IMAGE)))["choices"]
    for url in urls:
        assert served.ask(CHAT, question(part(url)))["choices"] == expected


@pytest.mark.parametrize(
    ("path", "words"), [("gone", "answered 404"), ("loop", "redirects"), ("vast", "20 MiB")]
)
def test_a_bad_reply_is_named_and_the_url_is_not(served, site, path, words):
    message = refusal(served, f"http://{site.host}/{path}?secret")
    assert words in message
    assert "secret" not in message + served.log


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("../allowed.png", "outside"),
        ("%2e%2e/allowed.png", "outside"),
        ("link.png", "outside"),
        ("../missing.png", "outside"),
        ("missing.png", "No such file"),
        ("pipe.png", "not a regular file"),
    ],
)
def test_only_files_in_the_folder_are_read(served, folder, name, words):
    assert words in refusal(served, f"{folder.as_uri()}/{name}")


def test_a_host_that_is_not_named_is_not_reached_even_by_a_redirect(served, site, folder):
    with hosting() as other:
        for url in (f"http://{other.host}/", f"http://{site.host}/to?http://{other.host}/"):
            assert "not an allowed host" in refusal(served, url)
        assert not other.seen
    assert "not valid HTTP" in refusal(served, f"http://{site.host}/to?{folder.as_uri()}/a")


def test_by_default_no_private_address_is_reached_and_a_text_model_fetches_nothing(tiny, server):
    with hosting() as site, Server(tiny("gemma3")) as default:
        for host in (site.host, f"localhost:{site.server_port}"):
            assert "not public" in refusal(default, f"http://{host}/a.png")
        assert "'image_url'" in refusal(server, f"http://{site.host}/a.png")
        assert not site.seen


def test_stalled_urls_hold_up_nobody(served, site):
    stalled = question(part(f"http://{site.host}/stall"))
    with ThreadPoolExecutor(20) as pool:
        waiting = [pool.submit(served.ask, CHAT, stalled) for _ in range(20)]
        wait_until(lambda: site.seen.count("/stall") == 20)
        expected = served.ask(CHAT, question(part(f"http://{site.host}/a.png")))["choices"]
        assert not any(each.done() for each in waiting)
        site.go_on.set()
        assert all(each.result()["choices"] == expected for each in waiting)


def test_fetches_leave_the_reserve_of_open_files_and_no_url_is_blamed(served, site):
    front = served.child("api")
    soft, hard = front.rlimit(resource.RLIMIT_NOFILE)
    stalled = question(*[part(f"http://{site.host}/stall")] * 8)
    site.go_on.clear()
    # Room for the request's connection, and for a few of its fetches.
    front.rlimit(resource.RLIMIT_NOFILE, ((front.num_fds() + 4) * 3 // 2, hard))
    try:
        response = served.post(CHAT, stalled)
    finally:
        front.rlimit(resource.RLIMIT_NOFILE, (soft, hard))
        site.go_on.set()
    assert response.status == 503
    assert "limit of open files" in response.json["error"]["message"]
    assert "New connections are being refused" not in served.log


def test_which_addresses_are_public():
    """Arithmetic alone: nothing connects."""
    private = "10.0.0.1 169.254.0.1 100.64.0.1 0.0.0.0 224.0.0.1 ::1 fd00::1 ::ffff:10.0.0.1"
    assert not any(map(is_public, [*private.split(), "64:ff9b::a00:1", "2002:a00:1::"]))
    assert all(map(is_public, ["11.0.0.1", "2600::1", "::ffff:11.0.0.1"]))
