"""What a decode server makes of `kv_transfer_params`, with no process and no socket."""

import time
from collections import Counter
from types import SimpleNamespace

import msgspec
import pytest

from stoker.config import Config, HttpConfig, KVStoreConfig, KVTransferConfig, ModelConfig, Secret
from stoker.engine.kv_transfer.resolver import TICKET_SECONDS, KVTransferResolver
from stoker.engine.kv_transfer.signing_keys import SigningKeys, find_signing_keys
from stoker.engine.kv_transfer.ticket import Claims, Ticket
from stoker.engine.request import KVTransferParams, ProcessedRequest
from stoker.engine.tenant import Tenants, current_tenant
from stoker.errors import RequestError
from stoker.kv_store.transfer import wire

PORT_SECRET = Secret("of the port")


class Side:
    """A server's resolver. `keys` has a letter for each API key, and the client's is "a"."""

    def __init__(self, keys="", secret=None, block_size=16, kv_digest="same"):
        transfer = KVTransferConfig(
            sends=True,
            receives=True,
            offloads=False,
            port=5600,
            secret=secret and Secret(secret),
            port_secret=PORT_SECRET,
        )
        http = HttpConfig(api_keys=tuple(map(Secret, keys)), api_key_file="keys")
        config = Config(model=ModelConfig(name="m"), kv_store=KVStoreConfig(transfer=transfer))
        plan = SimpleNamespace(block_size=block_size, cache_dtype="bfloat16")
        replica = SimpleNamespace(plan=plan, model_digest="same", kv_digest=kv_digest)
        self.tenants = Tenants(http)
        self.outcomes = Counter()
        self._resolver = KVTransferResolver(config, replica, self.tenants, self.outcomes)

    def issue(self, **request):
        return self._resolve({"do_remote_decode": True}, **request).make_kv_transfer_params()

    def receive(self, params, **request):
        return self._resolve(params, **request).kv_transfer.source

    def _resolve(self, params, key="a", prompt=(1, 2, 3), salt=None):
        tenant = self.tenants.find(key.encode()) or ""
        fields = dict.fromkeys(ProcessedRequest.__struct_fields__)
        fields |= {"prompts": [prompt], "mm_items": [[]], "cache_salt": f"{tenant} {salt}"}
        token = current_tenant.set(tenant)
        try:
            parsed = msgspec.convert(params, KVTransferParams)
            return self._resolver.resolve(parsed, ProcessedRequest(**fields))
        finally:
            current_tenant.reset(token)


@pytest.mark.parametrize(
    ("prefill", "decode"),
    [
        ({"secret": "s"}, {"secret": "s"}),
        ({"secret": "s", "keys": "ab"}, {"secret": "s", "keys": "a"}),
        ({"keys": "a"}, {"keys": "a"}),
        ({"keys": "abc"}, {"keys": "cba"}),
        ({"keys": "abcdefg"}, {"keys": "abcdefgh"}),
        ({"keys": "abc"}, {"keys": "acd"}),
    ],
)
def test_a_ticket_gives_the_key_of_its_grant_only_to_a_decode_server(prefill, decode):
    params = Side(**prefill).issue()
    source = Side(**decode).receive(params)
    grant_key = wire.grant_key(PORT_SECRET, source.grant)
    assert (source.host, source.port, source.key.value) == ("127.0.0.1", 5600, grant_key.hex())
    assert grant_key not in msgspec.msgpack.encode(Ticket.from_text(params["stoker_ticket"]))


def test_no_changed_ticket_is_followed():
    side = Side(secret="s")
    params = side.issue()
    text = params["stoker_ticket"]
    changes = [{"remote_port": 5601}, {"remote_host": "127.0.0.2"}, {"stoker_ticket": None}]
    changes += [{"stoker_ticket": each} for each in ("v1.", "v1.é", text[:-8], text + "A" * 5000)]
    changes += [
        {"stoker_ticket": text[:index] + ("B" if text[index] == "A" else "A") + text[index + 1 :]}
        for index in range(len(text) - 8)
    ]
    for change in changes:
        with pytest.raises(RequestError):
            side.receive(params | change)


@pytest.mark.parametrize("change", [{"prompt": (1, 2, 4)}, {"key": "b"}, {"salt": "pepper"}])
def test_a_ticket_is_good_only_for_its_own_prompt_and_tenant(change):
    side = Side("abc")
    assert side.receive(side.issue(), **change) is None
    assert side.outcomes["other_prompt"] == 1


def test_a_ticket_expires(monkeypatch):
    side = Side(secret="s")
    params = side.issue()
    later = time.time() + TICKET_SECONDS + 1
    monkeypatch.setattr(wire, "time", SimpleNamespace(time=lambda: later))
    assert side.receive(params) is None
    assert side.outcomes["expired"] == 1


def test_a_tenant_cannot_sign_or_open_a_ticket_with_its_own_api_key():
    side = Side("ab")
    params = side.issue()
    ticket = Ticket.from_text(params["stoker_ticket"])
    (own,) = find_signing_keys(Secret("a"), side.tenants).trusted
    keys = SigningKeys([own], own)
    assert ticket.verify(keys) is None
    claims = msgspec.msgpack.decode(ticket.claims, type=Claims)
    self_made = Ticket.sign(claims, bytes(wire.KEY_BYTES), keys).to_text()
    assert side.receive(params | {"stoker_ticket": self_made}) is None
    assert side.outcomes["other_keys"] == 1


@pytest.mark.parametrize(
    ("decode", "words"),
    [
        ({"secret": "t"}, "another secret.*same STOKER_KV_TRANSFER_SECRET"),
        ({"keys": "a"}, "another secret"),
        ({"secret": "s", "block_size": 32}, "--block-size: it has 16, and this one has 32"),
        ({"secret": "s", "kv_digest": "other"}, "differ in the hardware"),
    ],
)
def test_servers_that_cannot_work_together_fail_the_request(decode, words):
    with pytest.raises(RequestError, match=words):
        Side(**decode).receive(Side(secret="s").issue())
