"""Which environment variables a server that we start gets."""

import os
import re
from collections.abc import Collection

# A server needs these to fetch a gated model, or one in a bucket.
MODEL_CREDENTIALS = (
    "HF_TOKEN",
    "HF_TOKEN_PATH",
    "HUGGING_FACE_HUB_TOKEN",
    "GOOGLE_APPLICATION_CREDENTIALS",
)

_SECRET_NAME = re.compile(
    r"(keys?|token|secrets?|passw(or)?d|passphrase|credentials?|cookie|_auth|_pass|_pat)(_|$)",
    re.IGNORECASE,
)
_URL_WITH_LOGIN = re.compile(r"://[^/\s]*@")


def is_secret(name: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(name) or _URL_WITH_LOGIN.search(value))


def inherited(credentials: Collection[str]) -> dict[str, str]:
    """Returns our environment without the secrets that the server does not need. `SLIPSTREAM_`
    variables are left out too, so that only the recipe sets flags."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("SLIPSTREAM_")
        and (name in credentials or name.lower().endswith("_proxy") or not is_secret(name, value))
    }
