"""The command that measures how far a quantized model is from float32.

Run it as `python -m slipstream_bench.quality MODEL TEXT`.

docs/models.md compares int4 with llama.cpp's Q4_0, each against its own float32 run. Our side used
`--quantization int4 --cpu-kernels avx512-vnni --second-halves`. The other used conda-forge's CPU
build b9222, with f32.gguf from `convert_hf_to_gguf.py --outtype f32`:

    llama-quantize f32.gguf q4.gguf Q4_0
    llama-perplexity -m f32.gguf -f TEXT -c 1024 --kl-divergence-base base.kl
    llama-perplexity -m q4.gguf -f TEXT -c 1024 --kl-divergence-base base.kl --kl-divergence

llama.cpp's standard error on the rise in perplexity was 1.8 points.
"""

import itertools
from pathlib import Path
from typing import get_args

import click

from slipstream_bench.measures.quality import measure_quality
from slipstream_bench.reports.engine_tables import quality_table
from slipstream_bench.results.files import collect
from slipstream_bench.targets.engines import EngineSpec
from slipstream_engine.options import CpuKernelVariant, KvCacheDtype, Quantization
from slipstream_server.cli.command import SETTINGS, run_command


@click.command("quality", context_settings=SETTINGS)
@click.argument("model")
@click.argument("texts", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option(
    "--quantization", type=click.Choice(get_args(Quantization)), multiple=True, default=["int8"]
)
@click.option("--kv-cache-dtype", type=click.Choice(get_args(KvCacheDtype)), default="auto")
@click.option(
    "--cpu-kernels", type=click.Choice(get_args(CpuKernelVariant)), multiple=True, default=["auto"]
)
@click.option("--window", type=click.IntRange(min=4), default=1024, help="Tokens of context.")
@click.option("--second-halves", is_flag=True, help="Score the tokens that llama.cpp does.")
def _quality(
    model: str,
    texts: tuple[Path, ...],
    quantization: tuple[Quantization, ...],
    kv_cache_dtype: KvCacheDtype,
    cpu_kernels: tuple[CpuKernelVariant, ...],
    window: int,
    second_halves: bool,
) -> None:
    """Compare MODEL with itself in float32 on the reference kernels, over each of the TEXTS.

    \b
    Example:
      python -m slipstream_bench.quality HuggingFaceTB/SmolLM2-135M-Instruct README.md
    """
    flags = {"kv_cache_dtype": kv_cache_dtype}
    engines = [
        EngineSpec(recipe, model, flags | {"quantization": recipe, "cpu_kernels": variant})
        for recipe, variant in itertools.product(quantization, cpu_kernels)
    ]
    results = measure_quality(engines, texts, window, second_halves=second_halves)
    collect(results, lambda found: click.echo(quality_table(found).markdown()))


if __name__ == "__main__":
    run_command(_quality)
