"""A click command that also takes vLLM's flags, values and config file."""

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import click

from slipstream_engine.errors import SetupError
from slipstream_engine.options import SourceOptions
from slipstream_server.cli.topics import write_names, write_topics
from slipstream_server.cli.vllm.flags import (
    ASKS_FOR_EMBEDDINGS,
    OPPOSITES,
    SHORT,
    STORED_FORMATS,
    SWITCHES,
    TASK_FLAGS,
    VALUED,
    VALUES,
    NoEffect,
    Refused,
    TakenAs,
    Verdict,
)
from slipstream_server.cli.vllm.settings import CONFIG, MODEL, NAMES, Setting, Vocabulary, negated
from slipstream_server.config.flags import flag_group

log = logging.getLogger(__name__)

# These are keys of a context's `meta`.
_NOTICES, _SETTINGS, _TOPIC = "slipstream.notices", "slipstream.settings", "slipstream.help_topic"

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
        type=click.Path(file_okay=False),
        envvar="SLIPSTREAM_DOWNLOAD_DIR",
        default=None,
        metavar="DIR",
        help="Where the hub's files are kept, in place of HF_HUB_CACHE.",
    ),
)


def use_download_dir(folder: str | None) -> None:
    """The hub's client reads the variable as it is imported, here and in each replica."""
    if folder:
        os.environ["HF_HUB_CACHE"] = os.path.abspath(os.path.expanduser(folder))


def log_notices() -> None:
    """Parsing only collects them, since the log's format is not known until it ends."""
    for notice in click.get_current_context().meta[_NOTICES]:
        log.warning("%s", notice)


def check_model(model: str, source: SourceOptions) -> None:
    """Refuses a flag that says what the model is, where the model's files say otherwise."""
    settings = click.get_current_context().meta[_SETTINGS]
    stored = _find(settings, "--quantization")
    stored = stored if stored and stored.value in STORED_FORMATS.split() else None
    tasks = [x for x in settings if x.flag in TASK_FLAGS and x.value in ASKS_FOR_EMBEDDINGS]
    if not (stored or tasks):
        return
    # This is imported late, so that --help is quick.
    from slipstream_engine.checkpoints.locate import find_model

    found = find_model(model, source, with_adapter=True)
    config = found.model_config()
    # Whoever asks for AWQ must not be served floats, at four times the memory, without knowing.
    if stored and not (found.storage() or config.stored_recipes):
        raise SetupError(
            f"{_with_value(stored)} is for a checkpoint that is stored so, and {model} is not "
            "quantized; name one that is, or pass --quantization int4, int8 or w8a8"
        )
    for task in tasks:
        if ASKS_FOR_EMBEDDINGS[str(task.value)] != bool(config.pooling):
            has, can = ("a", "embed") if config.pooling else ("no", "generate")
            raise SetupError(
                f"{_with_value(task)} does not suit {model}, which has {has} modules.json that "
                f"pools, and so can only {can}; name another model, or leave that out"
            )


class TakesVllmFlags(click.Command):
    """The command line overrides --config, which overrides the SLIPSTREAM_ variables."""

    def __init__(self, *args: Any, only_for_serve: Iterable[click.Parameter] = (), **kwargs: Any):
        """The flags in `only_for_serve` get a notice, so that one file can serve both commands."""
        super().__init__(*args, **kwargs)
        self._only_for_serve = list(only_for_serve)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if topics := [x.removeprefix("--help=") for x in args if x.startswith("--help=")]:
            ctx.meta[_TOPIC], args = topics[-1], ["--help"]
        known = (*self.get_params(ctx), *self._only_for_serve)
        vocabulary = Vocabulary(x for x in known if isinstance(x, click.Option))
        ctx.meta[_SETTINGS] = settings = vocabulary.read(args)
        notices, words, defaults = list[str](), list[str](), dict[str, Any]()
        for setting in (x for x in settings if x.flag != MODEL):
            own = vocabulary.own.get(setting.flag)
            if own in self._only_for_serve:
                notices.append(f"{setting.given} has no effect: only `serve` uses it")
            elif translated := _translate(setting, own, notices):
                words += translated
            elif own and own.expose_value:  # It still overrides a variable.
                defaults[str(own.name)] = own.to_info_dict()["default"]
        ctx.meta[_NOTICES] = list(dict.fromkeys(notices))
        models = [str(x.value) for x in settings if x.flag == MODEL]
        try:
            rest = super().parse_args(ctx, [*words, "--", *models])
        except click.MissingParameter as error:
            if error.param and error.param.name == "model" and any(NAMES in x for x in words):
                raise click.UsageError(
                    f"MODEL is missing. Put it first, since {NAMES} takes every word up to the "
                    "next flag"
                ) from None
            raise
        ctx.params |= defaults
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


def _find(settings: Sequence[Setting], flag: str) -> Setting | None:
    return next((x for x in settings if x.flag == flag), None)


def _with_value(setting: Setting) -> str:
    _, value, given = setting
    return f"{given} {value}" if given.startswith("-") else f"{given} ({value})"


def _translate(setting: Setting, own: click.Option | None, notices: list[str]) -> list[str]:
    """Our own words for a setting. Adds to `notices` what the user should know of it."""
    flag, value, given = setting
    if own and isinstance(value, bool):
        return [flag] if value else own.secondary_opts[:1]
    verdict: Verdict | TakenAs
    if own and isinstance(value, str):
        verdict = VALUES.get(flag, {}).get(value) or _own_value(own, value)
        given = _with_value(setting)
    else:
        verdict = _verdict(setting)
    if isinstance(verdict, Refused):
        raise click.UsageError(f"{given} is not supported: {verdict.advice}")
    if isinstance(verdict, NoEffect):
        notices.append(f"{given} has no effect: {verdict.reason}")
        return []
    if verdict.notice:
        notices.append(f"{given} is taken as {verdict.value}: {verdict.notice}")
    return [f"{flag}={verdict.value}"]


def _own_value(own: click.Option, value: str) -> TakenAs | Refused:
    if isinstance(own.type, click.Choice) and value not in own.type.choices:
        default = ", or leave it out for the chat template's own" * ("parser" in str(own.name))
        return Refused(f"choose one of {', '.join(own.type.choices)}{default}")
    return TakenAs(value)


def _verdict(setting: Setting) -> Verdict:
    flag, value, given = setting
    if not (rule := SWITCHES.get(flag) or VALUED.get(flag)):
        raise click.UsageError(f"No such option: {given}")
    if value is False and isinstance(rule, Refused):
        return NoEffect(f"{negated(flag)} always holds")
    try:
        return rule(str(value)) if callable(rule) else rule
    except ValueError as error:
        raise click.UsageError(f"{given} is not a valid JSON object: {error}") from None


def _check_cache_type(settings: Sequence[Setting], flags: dict[str, Any]) -> None:
    asked = _find(settings, "--kv-cache-dtype")
    if asked and asked.value in ("bfloat16", "float16") and flags["dtype"] == "float32":
        raise click.UsageError(
            f"--kv-cache-dtype {asked.value} is not supported beside --dtype float32: "
            "choose auto or int8"
        )


def _spellings() -> list[tuple[str, str]]:
    rules = SWITCHES | VALUED

    def flags(is_kind: Callable[[object], bool]) -> str:
        return " ".join(sorted(flag for flag, rule in rules.items() if is_kind(rule)))

    return [
        ("Short", " ".join([*SHORT, *OPPOSITES])),
        *((flag, " ".join(values)) for flag, values in VALUES.items()),
        ("No effect", flags(lambda rule: isinstance(rule, NoEffect))),
        ("By their value", flags(callable)),
        ("Refused", flags(lambda rule: isinstance(rule, Refused))),
    ]
