"""The stage that times the same decodes in transformers, as a baseline on a GPU."""

import importlib.util
import itertools
import json
import time
from typing import Any

from slipstream_bench.measures.steps.roofline import timed_step
from slipstream_bench.qualify.stage import Findings, StageContext
from slipstream_bench.recipes.schema import StepGrid
from slipstream_bench.results.records import Check, StepShape, StepsResult
from slipstream_bench.targets.engines import EngineSpec
from slipstream_engine.models.folder import config_file, read_text

_UNTIMED_STEPS = 2  # The prefill, and the decode that loads the kernels.


def is_installed() -> bool:
    return all(map(importlib.util.find_spec, ("torch", "transformers")))


def decodes(engine: EngineSpec, grid: StepGrid, context: StageContext) -> Findings:
    """Times `generate` in bfloat16, with its default attention and cache, and no compilation."""
    torch: Any = importlib.import_module("torch")
    transformers: Any = importlib.import_module("transformers")
    on_gpu = engine.options.device == "gpu"
    if on_gpu and not torch.cuda.is_available():
        yield Check("decodes", "note", "this build of torch cannot use the GPU")
        return
    config = json.loads(read_text(config_file(engine.checkpoint.config)))
    shapes = [StepShape(*sizes) for sizes in grid.sizes if sizes[1] == 1]
    steps = []
    with torch.device("cuda" if on_gpu else "cpu"), torch.inference_mode():
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config), dtype=torch.bfloat16
        ).eval()
        for shape in shapes:
            try:
                steps.append(timed_step(shape, _seconds(torch, model, shape, grid.repeats)))
            except torch.OutOfMemoryError:
                yield Check(f"{shape.sequences} after {shape.context}", "note", "out of memory")
                continue
            yield StepsResult(
                label="",
                model_id=engine.public_name,
                server={
                    "device": torch.cuda.get_device_name() if on_gpu else "cpu",
                    "kernels": f"transformers {transformers.__version__}",
                },
                temperature=0,
                top_p=1,
                repeats=grid.repeats,
                peaks=None,
                steps=tuple(steps),
            )
    yield Check("decodes", "passed", f"{len(steps)} shapes, with torch {torch.__version__}")


class _Clock:
    """A streamer that records when `generate` hands over the prompts and each step's tokens."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        """The last `put` has already marked the end."""


def _seconds(torch: Any, model: Any, shape: StepShape, repeats: int) -> list[float]:
    """Times each greedy step until its tokens reach the host, as our own steps are timed."""
    vocab_size, clock = model.get_input_embeddings().num_embeddings, _Clock()
    prompts = torch.randint(vocab_size, (shape.sequences, shape.context))
    model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=_UNTIMED_STEPS + repeats,
        do_sample=False,
        eos_token_id=None,
        streamer=clock,
    )
    return [end - start for start, end in itertools.pairwise(clock.times)][_UNTIMED_STEPS:]
