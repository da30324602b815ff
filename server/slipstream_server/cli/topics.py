"""The help of a command with many flags: the common ones in full, and the rest by topic."""

import dataclasses
import re
import textwrap
from collections.abc import Sequence

import click

from slipstream_engine.options import EngineOptions, HostOptions, SourceOptions
from slipstream_server.config.caps import Caps
from slipstream_server.config.options import ApiOptions

_COMMON = {
    *("input_file", "output_file", "overwrite", "config", "host", "port", "api_key"),
    *("quantization", "max_model_len", "tensor_parallel_size", "served_model_name"),
}


def _fields(kind: type) -> str:
    return "|".join(f"^{field.name}$" for field in dataclasses.fields(kind))


# A flag is under the first topic that matches its name, so a new one needs no entry here.
_TOPICS = {
    "lora": "lora",
    "kernels": "^(tpu|cpu)_|^device|^compile",
    "model": f"{_fields(SourceOptions)}|dtype|quantization|^load_format|^download|^served",
    "answers": "template$|parser$|^generation|logprobs|^seed",
    "engine": f"{_fields(EngineOptions)}|prefix_caching|^scheduling",
    "hosts": f"{_fields(HostOptions)}|^slice",
    "logs": "log_|^stats|^profile",
    "network": _fields(ApiOptions),
    "limits": f"{_fields(Caps)}|^max_queued",
    "faults": "timeout|restarts",
    "other": "",
}


def write_names(formatter: click.HelpFormatter, title: str, names: str, width: int) -> None:
    """Click's own wrapping would break a flag at its hyphens."""
    lines = textwrap.wrap(
        names,
        formatter.width,
        initial_indent=f"  {title:{width}}",
        subsequent_indent=" " * (2 + width),
        break_on_hyphens=False,
        break_long_words=False,
    )
    formatter.write("\n".join(lines) + "\n")


def write_topics(
    flags: Sequence[click.Parameter],
    asked: str | None,
    context: click.Context,
    formatter: click.HelpFormatter,
) -> None:
    """`asked` is a topic, a part of a flag's name, or "all"."""

    def explain(title: str, some: Sequence[click.Parameter]) -> None:
        with formatter.section(title):
            formatter.write_dl([row for x in some if (row := x.get_help_record(context))])

    topics: dict[str, list[click.Parameter]] = {topic: [] for topic in _TOPICS}
    flags = [x for x in flags if isinstance(x, click.Option) and "--help" not in x.opts]
    for flag in flags:
        topics[next(x for x in _TOPICS if re.search(_TOPICS[x], str(flag.name)))].append(flag)
    topics = {topic: some for topic, some in sorted(topics.items()) if some}
    if asked is None:
        explain("Common flags", [x for x in flags if x.name in _COMMON])
        with formatter.section("Flags by topic (--help=TOPIC, --help=FLAG or --help=all for more)"):
            for topic, some in topics.items():
                if names := " ".join(max(x.opts, key=len) for x in some if x.name not in _COMMON):
                    write_names(formatter, topic, names, 9)
    elif asked == "all" or asked in topics:
        for topic in topics if asked == "all" else [asked]:
            explain(topic, topics[topic])
    elif found := [x for x in flags if asked.strip("-").replace("-", "_") in str(x.name)]:
        explain("Flags", found)
    else:
        raise click.UsageError(f"{asked!r} is no flag, and no topic: {', '.join(topics)} or all")
