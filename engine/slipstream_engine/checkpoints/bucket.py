"""Waits for a bucket for as long as it answers.

A large read may rightly take minutes, so a deadline for each request would not do. While one is
pending, small requests show whether the bucket can be reached at all.
"""

import logging
import re
import time
from typing import Any

log = logging.getLogger(__name__)

# TensorStore's defaults go on for a quarter of an hour. These give up after about 90 s.
CONTEXT = {"gcs_request_retries": {"max_retries": 12, "initial_delay": "1s", "max_delay": "10s"}}
_PROBE_CONTEXT = {
    "gcs_request_retries": {"max_retries": 1},
    "gcs_request_concurrency": {"limit": 1},  # It must not queue behind the large reads.
}
_PROBE_SECONDS = 3.0
_GIVE_UP_SECONDS = 60.0


def result_of(future: Any, location: str) -> Any:
    """The result of a request to a bucket. Like TensorStore, it raises ValueError for a failure."""
    probe, answered_at, has_warned = None, time.monotonic(), False
    while not _ends_soon(future):
        probe = probe or _probe(location)
        cause = "it gives no answer"
        if _ends_soon(probe):
            outcome, probe = cause_of(probe.exception() or ""), None
            if not (cause := outcome.partition("retry attempts failed: ")[2]):
                # Even a refusal is an answer.
                answered_at = time.monotonic()
                continue
        if not has_warned:
            has_warned = True
            log.warning(
                "Cannot reach %s (%s). Trying for %.0f s.", location, cause, _GIVE_UP_SECONDS
            )
        if time.monotonic() - answered_at > _GIVE_UP_SECONDS:
            future.cancel()
            raise ValueError(
                f"the bucket could not be reached for {_GIVE_UP_SECONDS:.0f} s ({cause}); check "
                "the network, and that a VM without an external address has Private Google Access"
            )
    return future.result()


def cause_of(error: object) -> str:
    """TensorStore's message, without the details that follow it."""
    return re.split(r" \[(?:source locations|tensorstore|curl_code|os_error)", str(error))[0]


def _probe(location: str) -> Any:
    import tensorstore

    context = tensorstore.Context(_PROBE_CONTEXT)
    return tensorstore.KvStore.open(f"{location}/", context=context).result().read("absent")


def _ends_soon(future: Any) -> bool:
    try:
        future.exception(timeout=_PROBE_SECONDS)
    except TimeoutError:
        return False
    return True
