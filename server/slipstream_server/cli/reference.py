"""Prints docs/reference.md from the declarations of the options and the metrics."""

import re

import click

from slipstream_engine.sizes import format_bytes
from slipstream_server.cli.serve import serve
from slipstream_server.config.flags import llm_flags
from slipstream_server.telemetry.metrics import FRONT_END_METRICS, REPLICA_METRICS, Declaration

_PAGE = """# Reference

`make reference` generates this page from the code.

## Flags

These are the flags of `slipstream serve`, with defaults in parentheses. `--max-num-seqs` is also
the variable `SLIPSTREAM_MAX_NUM_SEQS` and the `LLM` argument `max_num_seqs`. A switch has a `--no-`
form. `4K` is 4096 and `4k` 4000, and so with M and G. `--help=all` shows each number's range.

### For `serve` and `LLM`

{shared_flags}

### For `serve` only

{server_flags}

## Metrics

Each name starts with `slipstream_`. Its type and labels are in parentheses, and its aliases follow.
A replica's or a lone front end's counters start from zero when it restarts.

An alias describes the whole server, with no `engine` or `idx` label: counts are summed over
replicas, and shares are averaged. Shares run from 0 to 1, whatever their names say, except that
JetStream's `kv_cache_utilization_perc` runs to 100. Histograms keep Slipstream's buckets, so a
query that names a bucket's `le` may find nothing.

vLLM's aliases use the labels `finished_reason`, `block_size` and `num_gpu_blocks`, and add
`model_name`, which is `unnamed` for a path unless you give `--served-model-name`. There is no
`vllm:inter_token_latency_seconds`, which would cost time on every token. JetStream's aliases have
the label `id`, which is `$HOSTNAME` or a hash of the host's name. Its success count omits aborts
and errors. `http_requests_total` is vLLM's too, and groups statuses as `2xx`, `4xx` and `5xx`.

With LoRA on, there are two more gauges, whose value is the time and whose labels have adapters'
names between commas. `vllm:lora_requests_info` has `running_lora_adapters`, and
`waiting_lora_adapters` for those that wait for a slot. JetStream's `lora_request_info` has those on
a device in `running_lora_adapters`. In both, `max_lora` is the slots of all the replicas.

{metrics}
"""


def reference_page() -> str:
    flags, shared = [x for x in serve.params if isinstance(x, click.Option)], llm_flags()
    page = _PAGE.format(
        shared_flags="\n".join(_flag_line(x) for x in flags if x.name in shared),
        server_flags="\n".join(_flag_line(x) for x in flags if x.name not in shared),
        metrics="\n".join(map(_metric_line, FRONT_END_METRICS + REPLICA_METRICS)),
    )
    # Help is plain text, so the flags and variables that it names are marked as code here.
    return re.sub(r"(?<= )(--[a-z-]+|SLIPSTREAM_\w+|\*)", r"`\1`", page)


def _flag_line(flag: click.Option) -> str:
    default = flag.default
    if isinstance(default, bool):
        default = "on" if default else "off"
    elif isinstance(default, int) and flag.metavar == "SIZE":
        default = format_bytes(default)
    choices = f" {'|'.join(flag.type.choices)}" if isinstance(flag.type, click.Choice) else ""
    shown = "" if default in (None, ()) else f" ({default})"
    return f"- `{flag.opts[0]}{choices}`{shown}: {flag.help}"


def _metric_line(metric: Declaration) -> str:
    suffix = "_total" if metric.type == "counter" else ""
    facts = ", ".join([metric.type, *(f"`{label}`" for label in metric.labels)])
    aliases = ", ".join(f"`{alias}{suffix}`" for alias in metric.aliases)
    return f"- `{metric.field}{suffix}` ({facts}): {metric.help} {aliases}".rstrip()


if __name__ == "__main__":
    click.echo(reference_page(), nl=False)
