"""Parsers for the options whose text has a syntax of its own. Each raises ValueError."""

import json
import re


def parse_key(text: str) -> str:
    # A key that was read from a file may bring its byte-order mark and line ending.
    if not re.fullmatch(r"[!-~]+", key := text.lstrip("\ufeff").strip()):
        raise ValueError("it must be visible ASCII characters, with no spaces")
    return key


def parse_hosts(text: str) -> tuple[str, ...]:
    hosts = tuple(name.removesuffix(".") for name in _split(text))
    for host in hosts:
        if not re.fullmatch(r"\*|[a-z\d_][a-z\d_.-]*", host):
            raise ValueError(f"{host!r} is neither * nor a name such as llm.example, with no port")
    return hosts


def parse_origins(text: str) -> tuple[str, ...]:
    # Origins are compared as text, so each must be spelled as a browser spells it.
    origins = tuple(name.removesuffix("/") for name in _split(text))
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][a-z\d+.-]*://[^/*\s]+", origin):
            raise ValueError(f"{origin!r} is neither * nor an origin such as http://localhost:3000")
    return origins


def _split(text: str) -> list[str]:
    # vLLM takes a JSON list.
    names = json.loads(text) if text.startswith("[") else text.replace(",", " ").split()
    return [str(name).lower() for name in names]
