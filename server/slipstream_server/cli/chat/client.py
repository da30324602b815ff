"""Just enough of a client for the chat route. Every failure is a `ChatError`."""

import contextlib
import http.client
import ipaddress
import json
import os
import re
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import click
import msgspec

from slipstream_server.cli.chat.text import printable

_LISTING_SECONDS = 10  # A chat request has no timeout, since it may wait in the queue.
_MALFORMED_REPLY = (AttributeError, LookupError, RecursionError, TypeError, ValueError)


class ChatError(click.ClickException):
    def __init__(self, message: str, code: object = None) -> None:
        super().__init__(printable(message, err=True))  # The message may quote the server.
        self.code = code


class Delta(NamedTuple):
    reasoning: str
    content: str
    finish_reason: str | None


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *arguments: Any) -> None:
        """Follows none, because the key and the messages are only for the server the user named."""


class Client:
    def __init__(self, url: str, api_key: str | None) -> None:
        self.url = _root_of(url)
        self._key = (api_key or _key_in_environment(self.url)).lstrip("\ufeff").strip()
        if not re.fullmatch(r"[!-~]*", self._key):
            raise ChatError("the API key must be visible ASCII characters, with no spaces")
        # A proxy would take localhost to mean its own machine, so local requests bypass it.
        proxies = {} if _is_this_machine(self.url) else urllib.request.getproxies()
        scheme, authority, *_ = urllib.parse.urlsplit(self.url)
        is_proxied = scheme in proxies and not urllib.request.proxy_bypass(authority)
        if self._key and is_proxied and scheme == "http":  # A proxy cannot read HTTPS.
            raise ChatError(
                "the proxy in http_proxy could read the API key; "
                f"use an https address, or add {authority} to no_proxy"
            )
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler(proxies), _NoRedirects
        )

    def model(self, asked: str | None = None) -> str:
        """Returns the name that was asked for, if it is served, or with none the first."""
        with self._exchange("/v1/models", None, _LISTING_SECONDS) as response:
            names = [str(each["id"]) for each in json.load(response)["data"]]
            if asked and asked not in names:
                raise ChatError(f"{self.url} has no model {asked!r}; it has {', '.join(names)}")
            return asked or names[0]

    def answer(self, body: dict[str, Any]) -> Generator[Delta, None, None]:
        """Closing the generator closes the connection, which aborts the request."""
        data = json.dumps(body | {"stream": True}).encode()
        with self._exchange("/v1/chat/completions", data, None) as response:
            for line in response:
                if not (line.startswith(b"data:") and line.endswith(b"\n")):
                    continue
                event = json.loads(line.removeprefix(b"data:"))
                if "error" in event:
                    raise ChatError(f"the answer was cut short: {event['error']['message']}")
                for choice in event["choices"]:
                    delta, finish = choice["delta"], choice.get("finish_reason")
                    reasoning, content = delta.get("reasoning_content"), delta.get("content")
                    yield msgspec.convert((reasoning or "", content or "", finish), Delta)
                    if finish:
                        return
        raise ChatError("the answer was cut short: the server closed the connection")

    @contextlib.contextmanager
    def _exchange(
        self, path: str, data: bytes | None, timeout: float | None
    ) -> Iterator[http.client.HTTPResponse]:
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        if self._key:
            request.add_unredirected_header("Authorization", f"Bearer {self._key}")
        try:
            with self._opener.open(request, timeout=timeout) as response:
                yield response
        except urllib.error.HTTPError as error:
            with error:
                raise self._refusal(error) from None
        except urllib.error.URLError as error:
            raise ChatError(
                f"no server answers at {self.url} ({error.reason}). "
                "Start one with `slipstream serve`, or name another with --url"
            ) from None
        except (OSError, http.client.IncompleteRead) as error:
            raise ChatError(f"the reply from {self.url} was cut short: {error}") from None
        except (http.client.HTTPException, *_MALFORMED_REPLY):
            raise ChatError(f"{self.url} does not speak OpenAI's protocol; check --url") from None

    def _refusal(self, error: urllib.error.HTTPError) -> ChatError:
        if error.code == 401:
            fault = "the API key is wrong" if self._key else "the server needs an API key"
            beside = "" if _is_this_machine(self.url) else f" with SLIPSTREAM_URL={self.url}"
            return ChatError(f"{fault}; set --api-key or SLIPSTREAM_API_KEY{beside}")
        if 300 <= error.code < 400 and (target := error.headers["Location"]):
            return ChatError(f"{error.url} redirects to {target}; if you trust that, change --url")
        try:
            details = json.load(error)["error"]
            return ChatError(details["message"], details.get("code"))
        except (OSError, http.client.HTTPException, *_MALFORMED_REPLY):
            return ChatError(f"{error.url} answered {error.code} {error.reason}")


def _key_in_environment(url: str) -> str:
    """SLIPSTREAM_API_KEY is sent only to a server on this machine or at SLIPSTREAM_URL."""
    is_meant = _is_this_machine(url)
    with contextlib.suppress(ChatError):
        is_meant = is_meant or url == _root_of(os.environ.get("SLIPSTREAM_URL", ""))
    return os.environ.get("SLIPSTREAM_API_KEY", "") if is_meant else ""


def _is_this_machine(url: str) -> bool:
    name = urllib.parse.urlsplit(url).hostname or ""
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(name)
        return address.is_loopback or address.is_unspecified
    return name == "localhost"


def _root_of(url: str) -> str:
    """Takes an address as the server logs it, as OpenAI's clients want it, or bare."""
    root = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(root)
        is_plain = parts.hostname and parts.port != 0 and "@" not in parts.netloc
        if parts.scheme in ("http", "https") and is_plain:
            return root
    raise ChatError(f"--url {url!r} is not an address such as http://127.0.0.1:8000")
