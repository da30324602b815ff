"""Reads deploy/Dockerfile, as far as it uses the language. Anything more is an error."""

import json
import re
import shlex
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

ROOT = Path(__file__).parents[3]
DOCKER_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass
class Step:
    verb: str  # RUN or COPY.
    text: str
    folder: str
    env: dict


@dataclass
class Dockerfile:
    base: str = ""
    steps: list = field(default_factory=list)
    env: dict = field(default_factory=lambda: {"PATH": DOCKER_PATH})
    folder: str = "/"
    user: str = "0:0"
    ports: list = field(default_factory=list)
    entrypoint: list = field(default_factory=list)
    command: list = field(default_factory=list)


def read(**build_args):
    source = (ROOT / "deploy/Dockerfile").read_text().replace("\\\n", "")
    file, args = Dockerfile(), {}
    for line in source.splitlines():
        verb, _, text = line.partition(" ")
        match verb:
            case "" | "#":
                pass
            case "FROM" if not file.base:
                file.base = text
            case "ARG":
                name, _, default = text.partition("=")
                args[name] = build_args.pop(name, default)
            case "ENV":
                words = shlex.split(Template(text).substitute(file.env))
                file.env |= dict(word.split("=", 1) for word in words)
            case "RUN" | "COPY" if file.user == "0:0":
                file.steps.append(Step(verb, text, file.folder, args | file.env))
            case "WORKDIR":
                file.folder = text
            case "USER":
                file.user = text
            case "EXPOSE":
                file.ports += map(int, text.split())
            case "ENTRYPOINT":
                file.entrypoint = json.loads(text)
            case "CMD":
                file.command = json.loads(text)
            case _:
                raise ValueError(f"these tests cannot follow: {line}")
    assert not build_args, "the Dockerfile has no such ARG"
    return file


def copy_context(target, root=ROOT):
    """By Docker's rule: the last pattern that matches a file, or a folder above it, decides."""
    lines = (root / "deploy/Dockerfile.dockerignore").read_text().splitlines()
    everything, *rules = [line for line in lines if not line.startswith("#")]
    assert everything == "*"
    patterns = [(rule.startswith("!"), _as_regex(rule.lstrip("!"))) for rule in reversed(rules)]
    for top in {rule[1:].split("/")[0] for rule in rules if rule.startswith("!")}:
        for path in [root / top, *(root / top).rglob("*")]:
            name = str(path.relative_to(root))
            if path.is_file() and next((keep for keep, x in patterns if x.fullmatch(name)), False):
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, target / name)


def _as_regex(pattern):
    escaped = re.escape(pattern).replace(r"\*\*/", "(.+/)?").replace(r"\*", "[^/]*")
    return re.compile(f"{escaped}(/.+)?")
