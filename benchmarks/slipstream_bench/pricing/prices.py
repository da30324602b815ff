"""Prices a step as the executor runs it: the smallest bucket of `forward`, then of `sample`."""

from collections.abc import Iterable

from slipstream_bench.pricing.attention import AttentionPrices
from slipstream_bench.pricing.program import ProgramCosts
from slipstream_bench.pricing.program_texts import Texts, program_texts
from slipstream_bench.pricing.rules import ATTENTION_OVERHEAD, PARTS, Rules
from slipstream_bench.pricing.sampler import section_runs
from slipstream_engine.contract import MAX_TOP_LOGPROBS, Limits, StepPlan
from slipstream_engine.errors import SetupError
from slipstream_engine.models.config import ModelConfig
from slipstream_engine.options import EngineOptions
from slipstream_engine.planning.compiler_process import Job, compiler_name
from slipstream_engine.planning.hardware import CHIPS, Hardware
from slipstream_engine.planning.records import Layout


def compiled_prices(
    config: ModelConfig, options: EngineOptions, hardware: Hardware, layout: Layout
) -> "Prices":
    """For one replica. The first call for a model and its settings compiles, for minutes."""
    rules = Rules.for_chips(CHIPS[hardware.generation], layout.tensor_parallel_size)
    if options.dtype == "float32":
        raise SetupError("--dtype float32 has no price: the chip's peak in float32 is not known")
    texts = program_texts(Job(config, options, hardware, layout))
    return Prices(texts, config, layout.memory.limits, rules, compiler_name())


class Prices:
    def __init__(
        self, texts: Texts, config: ModelConfig, limits: Limits, rules: Rules, compiler: str
    ) -> None:
        self.compiler = compiler
        self._config = config
        self._forward, self._attention, self._sample = {}, {}, {}
        for tokens, text in texts["forward"].items():
            program = ProgramCosts(text, rules, samples=False)
            if (kernels := len(program.attention_operands)) != config.layers:
                raise SetupError(f"{config.layers} layers compiled to {kernels} attention kernels")
            self._forward[tokens] = program.costs
            self._attention[tokens] = AttentionPrices(config, program.attention_operands[0], rules)
        for rows, text in texts["sample"].items():
            # Scatters store each slot's last token, and each row's alternatives.
            small = max(limits.max_sequences, rows * MAX_TOP_LOGPROBS)
            self._sample[rows] = ProgramCosts(
                text, rules, samples=True, largest_scatter=small
            ).costs

    def step(self, plan: StepPlan, efficiency: float = 1.0) -> dict[str, float]:
        """Seconds of device time for each of PARTS. `efficiency` multiplies the assumed shares of
        bandwidth and of peak, and nothing else."""
        if plan.page_copies:
            raise SetupError("a step that copies pages, for several choices, has no price")
        parts = dict.fromkeys(PARTS, 0.0)
        tokens = _smallest(self._forward, sum([len(span.tokens) for span in plan.spans]), "tokens")
        for (_, part), cost in self._forward[tokens].items():
            parts[part] += cost.seconds(efficiency)
        parts["attention"] = self._attention[tokens].seconds(plan.spans) / efficiency
        parts["attention overhead"] = ATTENTION_OVERHEAD * len(plan.spans) * self._config.layers
        if plan.rows:
            runs = section_runs(plan.rows, self._config.vocab_size)
            rows = _smallest(self._sample, len(plan.rows), "rows")
            for (section, part), cost in self._sample[rows].items():
                parts[part] += runs[section] * cost.seconds(efficiency)
        return parts


def _smallest(buckets: Iterable[int], count: int, unit: str) -> int:
    if fitting := [size for size in buckets if size >= count]:
        return min(fitting)
    raise ValueError(f"no program was compiled for a step of {count} {unit}")
