"""What one client may ask of the server. Each default is above real use."""

from dataclasses import dataclass

from slipstream_engine.contract import MAX_LOGIT_BIASES
from slipstream_server.errors import InvalidRequest


@dataclass(frozen=True, kw_only=True)
class Caps:
    """Each is a flag of the same name."""

    max_request_bytes: int = 16 * 2**20
    max_pending_bytes: int = 256 * 2**20
    max_json_depth: int = 128
    max_json_values: int = 2**20
    max_schema_depth: int = 100
    max_prompts: int = 1024
    max_completions: int = 1024
    max_request_tokens: int = 2**22
    max_stop_strings: int = 64
    max_logit_biases: int = MAX_LOGIT_BIASES
    max_grammar_size: int = 2**20
    grammar_timeout: float = 10
    template_timeout: float = 5
    max_connections: int = 10_000
    receive_timeout: float = 30
    send_timeout: float = 60
    max_unread_tokens: int = 2**16
    trust_control_tokens: bool = False

    def check(self, cap: str, count: int, what: str, param: str | None = None) -> None:
        if count > getattr(self, cap):
            raise self.exceeded(cap, f"{count} {what}", param)

    def exceeded(self, cap: str, found: str, param: str | None = None) -> InvalidRequest:
        return InvalidRequest(
            f"the request has {found}, and the limit is {getattr(self, cap)} ({flag_of(cap)})",
            param=param,
            code="request_too_large" if cap == "max_request_bytes" else "limit_exceeded",
        )


DEFAULT_CAPS = Caps()


def flag_of(cap: str) -> str:
    return f"--{cap.replace('_', '-')}"
