"""The Jinja that chat templates are written for. It renders only inside a `Sandbox`."""

import functools
import json
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from slipstream_engine.errors import first_line

# `control_tokens` puts this in a client's text, to find that text again in the prompt. No language
# has this pair. Both are printable and have no case, so Jinja's filters leave them as they are.
LABEL = "\u2e4c\ua4c6"
_MAX_CHARACTERS = 2**25  # The limit on a prompt, which is far above any model's context.


def check_syntax(source: str) -> None:
    """Raises Jinja's error. Unlike compiling, parsing folds no constants, so it runs no code."""
    _environment().parse(source)


def render(source: str, variables: dict[str, Any]) -> tuple[str | None, str | None]:
    """Returns the text and None, or else None and the reason for the failure."""
    try:
        text = _compiled(source).render(variables)
    except MemoryError:
        return None, "it needed too much memory"
    except Exception as error:  # A template is a program, and can fail in any way.
        return None, first_line(error)[:1000]
    if len(text) > _MAX_CHARACTERS:
        return None, f"it wrote more than {_MAX_CHARACTERS} characters"
    return text, None


@functools.cache
def _compiled(source: str) -> jinja2.Template:
    return _environment().from_string(source)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=["jinja2.ext.loopcontrols", _GenerationTag],
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012  (Jinja declares it as an instance attribute.)

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes for HTML, which no model was trained on."""
    text = json.dumps(value, **{"ensure_ascii": False, **options})
    return text.replace(json.dumps(LABEL)[1:-1], LABEL)  # As `ensure_ascii` would spell it.


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)
