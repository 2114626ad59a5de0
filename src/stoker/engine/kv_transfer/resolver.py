"""Checks a request's `kv_transfer_params`, and writes those of a prefill server's reply."""

import hashlib
import logging
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple, NoReturn

import msgspec

from stoker.config import Config, KVTransferConfig, Secret
from stoker.engine.kv_transfer.signing_keys import SigningKeys, find_signing_keys
from stoker.engine.kv_transfer.ticket import Claims, Ticket
from stoker.engine.request import KVTransferParams, ProcessedRequest
from stoker.engine.tenant import Tenants
from stoker.errors import RequestError
from stoker.ipc.control_messages import AttachReplica
from stoker.ipc.engine_messages import KVTransfer, TransferSource
from stoker.kv_store.transfer import wire
from stoker.logs import ThrottledLog

_log = ThrottledLog(logging.getLogger(__name__))

FIELD = "kv_transfer_params"
TICKET_SECONDS = 600

# These are metric label values. With the last three the request fails.
TicketOutcome = Literal[
    "issued",
    "accepted",
    "expired",
    "other_prompt",
    "other_keys",
    "bad_signature",
    "other_model",
    "not_stoker",
]

_REASONS_TO_RECOMPUTE: dict[TicketOutcome, str] = {
    "expired": f"its ticket is over {TICKET_SECONDS} s old. Check the two machines' clocks",
    "other_prompt": "its ticket is for another prompt, adapter, tenant or cache_salt. If this "
    "repeats, give both servers the same tokenizer, chat template, adapters and API key flags",
    "other_keys": "the prefill server has other API keys than this one, so the two derive "
    "different KV transfer secrets. Unless keys are being rotated, give both the same keys, or the "
    "same STOKER_KV_TRANSFER_SECRET",
}


class _Context(NamedTuple):
    """What the ticket of one request is made from, or checked against."""

    config: KVTransferConfig
    keys: SigningKeys
    request_digest: bytes


class KVTransferResolver:
    """Issues and checks tickets. A client can only carry one, and never change it.

    A ticket that is merely of no use costs a recompute. One that shows that the servers can never
    work together fails its request, so that the mistake is noticed.
    """

    def __init__(
        self,
        config: Config,
        replica: AttachReplica,
        tenants: Tenants,
        outcomes: Counter[str],
    ) -> None:
        self._config = config.kv_store.transfer if config.kv_store else None
        self._tenants = tenants
        self._outcomes = outcomes
        self._parallel_config = config.parallel
        self.set_replica(replica)

    def set_replica(self, replica: AttachReplica) -> None:
        """Issue and accept tickets for this replica's weights, which an update changes."""
        parallel = self._parallel_config
        # In the order in which a difference is reported, since the last covers all the others.
        self._settings = {
            "--tensor-parallel-size": str(parallel.tensor_parallel_size),
            "--pipeline-parallel-size": str(parallel.pipeline_parallel_size),
            "--enable-expert-parallel": str(parallel.enable_expert_parallel),
            "--block-size": str(replica.plan.block_size),
            "--kv-cache-dtype": replica.plan.cache_dtype,
            "the model, its --dtype or its --quantization": replica.model_digest[:16],
            "the hardware, the kernels, the draft model or the version": replica.kv_digest[:16],
        }

    def resolve(self, params: KVTransferParams, request: ProcessedRequest) -> ProcessedRequest:
        """Return the request with the transfers that it asks for."""
        if not (params.do_remote_decode or params.do_remote_prefill):
            return request
        config = self._require_role(params)
        keys = find_signing_keys(config.secret, self._tenants)
        context = _Context(config, keys, _request_digest(request))
        source = self._check_ticket(params, context) if params.do_remote_prefill else None
        make_params: Callable[[], dict[str, Any]] | None = None
        if params.do_remote_decode:
            make_params = partial(self._issue_ticket, context)
        return msgspec.structs.replace(
            request,
            kv_transfer=KVTransfer(exports=bool(params.do_remote_decode), source=source),
            make_kv_transfer_params=make_params,
        )

    def _require_role(self, params: KVTransferParams) -> KVTransferConfig:
        config = self._config
        if not (config and config.port_secret):
            raise RequestError(
                f"{FIELD} needs a server that is set up for KV transfer.",
                'Start `stoker serve` with --kv-transfer-config \'{"kv_connector": '
                '"NixlConnector", "kv_role": "kv_both"}\'.',
                param=FIELD,
            )
        for is_asked, is_able, work, role in (
            (params.do_remote_decode, config.sends, "prefill", "kv_consumer"),
            (params.do_remote_prefill, config.receives, "decode", "kv_producer"),
        ):
            if is_asked and not is_able:
                raise RequestError(
                    f"{FIELD} asks this server to be a {work} server, but its kv_role is {role}.",
                    "Check the router's --prefill and --decode, or make the role kv_both.",
                    param=FIELD,
                )
        return config

    def _issue_ticket(self, context: _Context) -> dict[str, Any]:
        """The reply's `kv_transfer_params`. The ticket's time runs from now."""
        config = context.config
        assert config.port_secret
        grant = wire.new_grant(int(time.time()) + TICKET_SECONDS)
        claims = Claims(config.host, config.port, grant, context.request_digest, self._settings)
        ticket = Ticket.sign(claims, wire.grant_key(config.port_secret, grant), context.keys)
        self._outcomes["issued"] += 1
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_engine_id": "stoker",
            "remote_request_id": grant[: wire.NONCE_BYTES].hex(),
            "remote_block_ids": [],
            "remote_host": config.host,
            "remote_port": config.port,
            "stoker_ticket": ticket.to_text(),
        }

    def _check_ticket(self, params: KVTransferParams, context: _Context) -> TransferSource | None:
        """Return where the prompt's blocks are, or None if it must be computed again."""
        try:
            ticket = Ticket.from_text(params.stoker_ticket or "")
            verified = ticket.verify(context.keys)
            has_expired = verified and wire.has_expired(verified[0].grant)
        except ValueError:
            self._refuse(
                "not_stoker",
                f"{FIELD} has no stoker_ticket that this version can read.",
                "Both ends must be Stoker, which cannot pair with a vLLM, and the router must pass "
                f"on all of the prefill server's {FIELD}.",
            )
        if not verified and ticket.has_own_signature(context.keys):
            self._recompute("other_keys")
            return None
        if not verified:
            self._refuse(
                "bad_signature",
                f"{FIELD} was signed with another secret than this server's, or has been changed.",
                "Give the prefill and the decode server the same STOKER_KV_TRANSFER_SECRET, or the "
                "same API keys. Each logs at start-up where its secret is from.",
            )
        claims, grant_key = verified
        if (params.remote_host, params.remote_port) != (claims.host, claims.port):
            self._refuse(
                "bad_signature",
                f"The remote_host or remote_port of {FIELD} has been changed.",
                "Pass them on as they are. The prefill server's VLLM_NIXL_SIDE_CHANNEL_HOST is the "
                "address.",
            )
        self._require_same_settings(claims.settings)
        if has_expired or claims.request_digest != context.request_digest:
            self._recompute("expired" if has_expired else "other_prompt")
            return None
        self._outcomes["accepted"] += 1
        return TransferSource(claims.host, claims.port, claims.grant, Secret(grant_key.hex()))

    def _require_same_settings(self, theirs: dict[str, str]) -> None:
        for name, value in self._settings.items():
            if theirs.get(name) != value:
                self._refuse(
                    "other_model",
                    f"The prefill server computes other bits than this one. They differ in {name}: "
                    f"it has {theirs.get(name)}, and this one has {value}.",
                    "Start both with the same model and flags, on the same kind of hardware.",
                )

    def _recompute(self, outcome: TicketOutcome) -> None:
        self._outcomes[outcome] += 1
        _log.warning(outcome, f"A prompt is computed again: {_REASONS_TO_RECOMPUTE[outcome]}.")

    def _refuse(self, outcome: TicketOutcome, cause: str, remedy: str) -> NoReturn:
        self._outcomes[outcome] += 1
        _log.error(outcome, f"A KV transfer is refused. {cause} {remedy}")
        raise RequestError(cause, remedy, param=FIELD)


def _request_digest(request: ProcessedRequest) -> bytes:
    """A hash of all that names a request's blocks. Its cache salt includes the tenant."""
    images = [[(item.start, item.digest) for item in items] for items in request.mm_items]
    adapter = [request.adapter.digest] if request.adapter else []
    content = msgspec.msgpack.encode([request.cache_salt, request.prompts, images, *adapter])
    return hashlib.sha256(content).digest()
