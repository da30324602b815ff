"""The options that limit a client, and the error for a request that exceeds one."""

from dataclasses import dataclass
from typing import Annotated

from slipstream_engine.contract import MAX_LOGIT_BIASES
from slipstream_engine.options import Bytes, Count, Flag
from slipstream_server.errors import InvalidRequest

_Timeout = Annotated[float, Flag(min=0, max=86_400, min_open=True)]


@dataclass(frozen=True, kw_only=True)
class Caps:
    """Limits on what a client may ask. Each default is above what real use needs."""

    max_request_bytes: Bytes = 16 * 2**20
    """The largest HTTP body or gRPC message."""
    max_pending_bytes: Bytes = 256 * 2**20
    """The most that a front end holds of requests and unread replies above 64 KiB."""
    # The upper bounds of these two are those of the JSON parsers in pydantic and llguidance.
    max_json_depth: Annotated[int, Flag(min=8, max=200)] = 128
    """The deepest nesting in a body or a tool call's arguments."""
    max_schema_depth: Annotated[int, Flag(min=1, max=118)] = 100
    """The deepest nesting in a JSON schema, including a tool's."""
    max_json_values: Count = 2**20
    """The most values in a body, token ids included. A key counts 3 more, and an object 32."""
    max_prompts: Count = 1024
    """The most prompts in a request."""
    max_completions: Count = 1024
    """The most completions in a request, which is its prompts times n."""
    max_request_tokens: Count = 2**22
    """The most tokens in a request's prompts times n, and separately in an unstreamed reply.
    Each alternative in logprobs counts as a token."""
    max_stop_strings: Count = 64
    """The most stop strings in a request."""
    max_logit_biases: Annotated[int, Flag(min=0, max=MAX_LOGIT_BIASES)] = MAX_LOGIT_BIASES
    """The most entries in a request's logit_bias."""
    max_grammar_size: Count = 2**20
    """The most characters in a schema, regex or grammar. It shrinks beyond 32 completions."""
    max_grammar_bytes: Bytes = 2**30
    """The most that a replica holds of compiled grammars. Those above 1 MiB share half of it."""
    grammar_timeout: _Timeout = 10
    """Seconds allowed to compile a structured output's grammar, and to wait for that."""
    template_timeout: _Timeout = 5
    """Seconds allowed to apply the chat template."""
    max_lora_modules: Count = 4096
    """The most LoRA adapters that the server has names for."""
    max_connections: Count = 10_000
    """The most connections on each port of each front end, within the limit on open files."""
    receive_timeout: _Timeout = 30
    """Seconds allowed to finish a TLS handshake, to send a request, or with an API key to leave
    a gRPC connection idle."""
    send_timeout: _Timeout = 60
    """Seconds that a client may read nothing of its reply."""
    max_unread_tokens: Count = 2**16
    """The most tokens that a stream's client may fall behind."""
    trust_control_tokens: bool = False
    """Read a control token that any text of a chat spells out as that token, as transformers
    does. A client can then forge turns."""

    def check(self, cap: str, count: int, what: str, param: str | None = None) -> None:
        if count > getattr(self, cap):
            raise self.exceeded(cap, f"{count} {what}", param)

    def exceeded(self, cap: str, found: str, param: str | None = None) -> InvalidRequest:
        return InvalidRequest(
            f"the request has {found}, and the limit is {getattr(self, cap)} ({flag_of(cap)})",
            param=param,
            code="request_too_large" if cap == "max_request_bytes" else "limit_exceeded",
            reason=flag_of(cap),
        )


DEFAULT_CAPS = Caps()


def flag_of(option: str) -> str:
    return f"--{option.replace('_', '-')}"
