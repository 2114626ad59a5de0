"""The flags and variables that change the HTTP server's behaviour, tested as a client sees them."""

import http.client
import math
import shutil
import socket
import ssl
import sys

import openai
import pytest
import trustme

from stoker.api.app import OPEN_PATHS, ROUTES
from tests.support.server import CHAT, COMPLETIONS, JSON, Server
from tests.support.tiny import write_json

HELLO = [{"role": "user", "content": "hello"}]
KEY = "sk-not-for-the-log"


def test_a_key_cors_and_a_root_path_through_the_module_entry_point(tiny):
    module = (sys.executable, "-m", "stoker.entrypoints.openai.api_server", "--model")
    flags = ["--api-key", "other", KEY, "--allowed-origins", '["http://page.test"]']
    flags += ["--root-path", "/llm", "--enable-request-id-headers"]
    flags += ["--enable-log-requests", "--enable-log-outputs"]
    with Server(tiny(), *flags, command=module) as server:
        for path in [*ROUTES, "/unknown"]:
            for spelling in (path, f"/llm{path}"):
                assert server.get(spelling).status == (200 if path in OPEN_PATHS else 401)
        assert server.get(f"/v1/models?key={KEY}").json == {"error": "Unauthorized"}
        with pytest.raises(openai.AuthenticationError):
            server.client(KEY[:-1]).models.list()
        assert server.client(KEY).models.list().data
        assert server.get("/openapi.json").json["servers"] == [{"url": "/llm"}]

        headers = JSON | {"x-api-key": KEY, "X-Request-Id": "mine"}
        reply = server.post(f"/llm{COMPLETIONS}", {"prompt": "a"}, headers=headers)
        assert (reply.json["id"], reply.headers["x-request-id"]) == ("cmpl-mine", "mine")
        server.post(
            COMPLETIONS,
            {"prompt": "a", "request_id": "\nFORGED"},
            headers=JSON | {"x-api-key": KEY},
        )

        for origin, status in (("http://page.test", 200), ("http://other.test", 400)):
            asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
            assert server.request("OPTIONS", CHAT, headers=asking).status == status
        assert "cmpl-mine ended with" in server.log
        assert KEY not in server.log
        assert "\nFORGED" not in server.log


def test_tls_with_the_response_store_turned_off(tiny, tmp_path):
    authority = trustme.CA()
    context = ssl.create_default_context()
    authority.configure_trust(context)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    flags = ["--ssl-certfile", tmp_path / "pem", "--ssl-keyfile", tmp_path / "pem"]
    with Server(tiny(), *flags, env={"VLLM_ENABLE_RESPONSES_API_STORE": "0"}) as server:

        def send(method, path, body=None):
            connection = http.client.HTTPSConnection("127.0.0.1", server.port, context=context)
            return server.request(method, path, body, connection=connection)

        assert send("POST", COMPLETIONS, {"prompt": "a"}).status == 200
        assert "https://" in server.log

        body = {"input": "a", "store": True, "max_output_tokens": 1}
        response = send("POST", "/v1/responses", body).json
        assert response["store"] is False
        missing = send("GET", f"/v1/responses/{response['id']}")
        assert (missing.status, "stores no responses" in missing.text) == (404, True)
        refusal = send("POST", "/v1/responses", body | {"background": True})
        assert (refusal.status, refusal.json["error"]["param"]) == (400, "background")


def test_a_unix_socket_with_dummy_weights_and_no_tokenizer(tiny, tmp_path, monkeypatch):
    shutil.copy(tiny() / "config.json", tmp_path)
    monkeypatch.chdir(tmp_path)  # The path of a Unix socket must be short.
    socket.create_server(
        "s", family=socket.AF_UNIX
    ).close()  # A stale socket file, as after a kill.
    flags = ["--uds", "s", "--load-format", "dummy", "--skip-tokenizer-init"]
    with Server(tmp_path, *flags) as server:

        def post(body):
            connection = http.client.HTTPConnection("localhost")
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.connect("s")
            return server.post(COMPLETIONS, body, connection=connection).json

        (choice,) = post({"prompt": [1, 2], "ignore_eos": True})["choices"]
        assert (choice["text"], len(choice["token_ids"])) == ("", 16)
        assert "--skip-tokenizer-init" in post({"prompt": "a"})["error"]["message"]


def test_generation_defaults_templates_and_processed_logprobs(tiny, tmp_path):
    directory = shutil.copytree(tiny(), tmp_path / "model")
    write_json(
        directory / "generation_config.json", {"top_k": 2, "top_p": 0.1, "max_new_tokens": 4}
    )
    flags = [
        "--override-generation-config",
        '{"top_p": 1}',
        "--logprobs-mode",
        "processed_logprobs",
    ]
    flags += ["--chat-template", "{{ word }}{{ messages[0].content }}", "--response-role", "bot"]
    flags += [
        "--default-chat-template-kwargs",
        '{"word": "a", "wrod": 1}',
        "--trust-request-chat-template",
    ]
    with Server(directory, *flags, env={"STOKER_CPU_KERNELS": "portable"}) as server:

        def chat(**fields):
            body = {"messages": HELLO, "logprobs": True, "top_logprobs": 3, "ignore_eos": True}
            return server.ask(CHAT, body | {"return_prompt_text": True} | fields)

        def unmasked_probabilities(reply):
            tops = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
            return [math.exp(top["logprob"]) for top in tops if top["logprob"] > -9999]

        default = chat()
        assert (len(unmasked_probabilities(default)), sum(unmasked_probabilities(default))) == (
            2,
            pytest.approx(1),
        )
        assert len(unmasked_probabilities(chat(top_k=0))) == 3
        assert [r["usage"]["completion_tokens"] for r in (default, chat(max_tokens=9))] == [4, 9]
        assert (default["prompt_text"], default["choices"][0]["message"]["role"]) == (
            "ahello",
            "bot",
        )
        assert chat(chat_template_kwargs={"word": "b"})["prompt_text"] == "bhello"
        assert chat(chat_template="{{ word * 2 }}")["prompt_text"] == "aa"
        assert "portable kernels" in server.log
        assert "the template never reads wrod" in server.log
