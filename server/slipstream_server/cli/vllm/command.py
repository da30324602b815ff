"""A click command that also takes vLLM's flags, values and config file."""

import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

import click

from slipstream_server.cli.topics import write_names, write_topics
from slipstream_server.cli.vllm.flags import (
    OPPOSITES,
    SHORT,
    SWITCHES,
    VALUED,
    VALUES,
    Becomes,
    Idle,
    Refused,
    Verdict,
)
from slipstream_server.cli.vllm.settings import CONFIG, MODEL, NAMES, Setting, Vocabulary, negated
from slipstream_server.config.flags import flag_group

log = logging.getLogger(__name__)

_NOTICES, _TOPIC = "slipstream.notices", "slipstream.help_topic"  # Keys of a context's `meta`.

file_flags = flag_group(
    click.option(
        CONFIG,
        default=None,
        metavar="FILE",
        expose_value=False,
        help="A YAML file of flags, such as `max-model-len: 8k`. Other flags override it.",
    ),
    click.option(
        "--download-dir",
        type=click.Path(file_okay=False, resolve_path=True),
        envvar="SLIPSTREAM_DOWNLOAD_DIR",
        default=None,
        metavar="DIR",
        help="Where the hub's files are kept, in place of HF_HUB_CACHE.",
    ),
)


def use_download_dir(folder: str | None) -> None:
    """The hub's client reads the variable as it is imported, here and in each replica."""
    if folder:
        os.environ["HF_HUB_CACHE"] = folder


def log_notices() -> None:
    """Parsing only collects them, since the log's format is not known until it ends."""
    for notice in click.get_current_context().meta[_NOTICES]:
        log.warning("%s", notice)


class TakesVllmFlags(click.Command):
    """The command line overrides --config, which overrides the SLIPSTREAM_ variables."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if topics := [x.removeprefix("--help=") for x in args if x.startswith("--help=")]:
            ctx.meta[_TOPIC], args = topics[-1], ["--help"]
        vocabulary = Vocabulary(x for x in self.get_params(ctx) if isinstance(x, click.Option))
        settings = vocabulary.read_words(args)
        if files := [str(x.value) for x in settings if x.flag == CONFIG]:
            if files[1:]:
                raise click.UsageError(f"{CONFIG} takes one file")
            given = {x.flag for x in settings}
            settings[:0] = [x for x in vocabulary.read_file(files[0]) if x.flag not in given]
        models, notices, words = _models(settings), list[str](), list[str]()
        for setting in settings:
            if setting.flag != MODEL:
                words += _translate(setting, vocabulary.own.get(setting.flag), notices)
        ctx.meta[_NOTICES] = list(dict.fromkeys(notices))
        try:
            rest = super().parse_args(ctx, [*words, "--", *models])
        except click.MissingParameter as error:
            if error.param and error.param.name == "model" and any(NAMES in x for x in words):
                raise click.UsageError(
                    f"MODEL is missing. Put it first, since {NAMES} takes every word up to the "
                    "next flag"
                ) from None
            raise
        _check_cache_type(settings, ctx.params)
        return rest

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        topic = ctx.meta.get(_TOPIC)
        if topic != "vllm":
            write_topics(self.get_params(ctx), topic, ctx, formatter)
        if topic in (None, "vllm"):
            with formatter.section("vLLM's spellings"):
                formatter.write_text(
                    "--model MODEL, -tp, -dp, -q, underscores, --flag.key VALUE, counts such as "
                    "8k (8000) and 8K (8192), and values such as --dtype half are read. A flag "
                    "that cannot matter here gets a notice, and one that we lack is refused. "
                    "--help=vllm lists them."
                )
                if topic:
                    formatter.write_paragraph()
                    for title, names in _spellings():
                        write_names(formatter, title, names, 20)


def _models(settings: Sequence[Setting]) -> list[str]:
    models = [at for at, x in enumerate(settings) if x.flag == MODEL]
    if models[1:]:
        # The stray word is not quoted, since it may be a second key.
        before = settings[models[1] - 1]
        if before.flag == "--api-key":
            raise click.UsageError("--api-key takes one key, which all clients share")
        raise click.UsageError(
            f"there is a second MODEL, or an extra argument, after {before.given}"
        )
    return [str(settings[at].value) for at in models]


def _translate(setting: Setting, own: click.Option | None, notices: list[str]) -> list[str]:
    """Our own words for a setting. Adds to `notices` what the user should know of it."""
    flag, value, given = setting
    if own and isinstance(value, bool):
        return [flag] if value else own.secondary_opts[:1]
    verdict: Verdict | Becomes
    if own and isinstance(value, str):
        verdict = VALUES.get(flag, {}).get(value) or _own_value(own, value)
        given = f"{given} {value}" if given.startswith("-") else f"{given} ({value})"
    else:
        verdict = _verdict(setting)
    if isinstance(verdict, Refused):
        raise click.UsageError(f"{given} is not supported: {verdict.advice}")
    if isinstance(verdict, Idle):
        notices.append(f"{given} has no effect: {verdict.reason}")
        return []
    if verdict.notice:
        notices.append(f"{given} is taken as {verdict.value}: {verdict.notice}")
    return [f"{flag}={verdict.value}"]


def _own_value(own: click.Option, value: str) -> Becomes | Refused:
    if isinstance(own.type, click.Choice) and value not in own.type.choices:
        default = ", or leave it out for the chat template's own" * ("parser" in str(own.name))
        return Refused(f"choose one of {', '.join(own.type.choices)}{default}")
    return Becomes(value)


def _verdict(setting: Setting) -> Verdict:
    flag, value, given = setting
    if not (rule := SWITCHES.get(flag) or VALUED.get(flag)):
        raise click.UsageError(f"No such option: {given}")
    if value is False and isinstance(rule, Refused):
        return Idle(f"{negated(flag)} always holds")
    try:
        return rule(str(value)) if callable(rule) else rule
    except ValueError as error:
        raise click.UsageError(f"{given} is not a valid JSON object: {error}") from None


def _check_cache_type(settings: Sequence[Setting], flags: dict[str, Any]) -> None:
    asked = [x.value for x in settings if x.flag == "--kv-cache-dtype"][-1:]
    if asked in (["bfloat16"], ["float16"]) and flags["dtype"] == "float32":
        raise click.UsageError(
            f"--kv-cache-dtype {asked[0]} is not supported beside --dtype float32: "
            "choose auto or int8"
        )


def _spellings() -> list[tuple[str, str]]:
    rules = SWITCHES | VALUED

    def flags(is_kind: Callable[[object], bool]) -> str:
        return " ".join(sorted(flag for flag, rule in rules.items() if is_kind(rule)))

    return [
        ("Short", " ".join([*SHORT, *OPPOSITES])),
        *((flag, " ".join(values)) for flag, values in VALUES.items()),
        ("No effect", flags(lambda rule: isinstance(rule, Idle))),
        ("By their value", flags(callable)),
        ("Refused", flags(lambda rule: isinstance(rule, Refused))),
    ]
