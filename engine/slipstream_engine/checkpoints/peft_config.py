"""The rules of PEFT's adapter_config.json: which modules have factors, of what rank and scale."""

import json
import logging
import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError
from pydantic_core import SchemaError, SchemaValidator, core_schema

from slipstream_engine.errors import SetupError

log = logging.getLogger(__name__)

MERGE = "merge it into the weights with PEFT's merge_and_unload(), and serve those"

# These change nothing that a trained adapter computes, or do so only through something that is
# checked: `bias` through its tensors, a task's head through modules_to_save, and the configs of
# the ways to initialize through init_lora_weights.
_HARMLESS = (
    *("task_type", "auto_mapping", "peft_version", "revision", "inference_mode", "runtime_config"),
    *("lora_dropout", "bias", "layers_pattern", "fan_in_fan_out", "ensure_weight_tying"),
    *("qalora_group_size", "megatron_core", "merge_weights", "unsloth_fixed"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
)
_REFUSED = {
    "use_dora": "DoRA rescales the base weights",
    "modules_to_save": "it replaces whole modules",
    "trainable_token_indices": "it replaces rows of the embedding",
    "lora_bias": "its factors have biases",
    "target_parameters": "it adapts experts or other bare parameters",
    "layer_replication": "it adds layers",
    "alora_invocation_tokens": "aLoRA acts only from those tokens on",
    "use_qalora": "QA-LoRA pools its inputs",
    "use_bdlora": "its factors are block-diagonal",
    "arrow_config": "it routes between several adapters",
    "kasa_config": "KaSA changes the base weights",
    "monteclora_config": "it holds a sampler's weights",
    "velora_config": "it holds projections beside its factors",
    "megatron_config": "it was made for Megatron's layers",
}
# The values of init_lora_weights that leave the base weights as they are.
_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
_MAX_PATTERNS = 4096
# Copies of one model, also quantized ones, differ by these words of their names.
_OF_A_COPY = re.compile(
    r"meta|hf|unsloth|bnb|awq|gptq|quantized|dynamic|\d+bit|(int|fp|bf|w\d+a)\d+"
)

_Rank = Annotated[int, Field(gt=0, lt=1 << 20)]
_Alpha = Annotated[float, Field(allow_inf_nan=False)]


class LoraConfig(BaseModel):
    """The settings that are honoured, with PEFT's defaults. Modules have PEFT's names."""

    base_model_name_or_path: str | None = None
    r: _Rank = 8
    lora_alpha: _Alpha = 8
    use_rslora: bool | None = False
    rank_pattern: Annotated[dict[str, _Rank], Field(max_length=_MAX_PATTERNS)] | None = None
    alpha_pattern: Annotated[dict[str, _Alpha], Field(max_length=_MAX_PATTERNS)] | None = None
    target_modules: frozenset[str] | str | None = None
    exclude_modules: frozenset[str] | str | None = None
    layers_to_transform: list[int] | int | None = None

    def names_another_base(self, served: str) -> bool:
        named = self.base_model_name_or_path
        return bool(named and _model_words(named) != _model_words(served))

    def ranks_and_scales(self, modules: Collection[str]) -> dict[str, tuple[int, float]]:
        ranks = _by_pattern("rank_pattern", self.rank_pattern or {}, modules)
        alphas = _by_pattern("alpha_pattern", self.alpha_pattern or {}, modules)
        found = {}
        for module in modules:
            rank, alpha = ranks.get(module, self.r), alphas.get(module, self.lora_alpha)
            found[module] = rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)
        return found

    def targets(self, layers: Mapping[str, int]) -> set[str] | None:
        """Those of the modules, each given with its layer, that PEFT would adapt.

        It is None where the config does not tell, and then the tensors alone decide.
        """
        named, chosen = self.target_modules, self.layers_to_transform
        if not named or (isinstance(named, str) and named.lower() == "all-linear"):
            return None
        try:
            found = _matching(named, layers) - _matching(
                self.exclude_modules or frozenset(), layers
            )
        except SchemaError:
            return None
        if isinstance(named, str) or chosen in (None, []):
            return found
        wanted = set(chosen) if isinstance(chosen, list) else {chosen}
        return {module for module in found if module in named or layers[module] in wanted}


def parse_config(content: bytes, source: str | None = None) -> LoraConfig:
    """Without a `source` to name, it gives no warning."""
    try:
        keys = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise SetupError(f"its config is not valid JSON: {error}") from error
    if not isinstance(keys, dict):
        raise SetupError("its config must be a JSON object")
    if (kind := keys.pop("peft_type", None)) != "LORA":
        raise SetupError(f"its peft_type is {_brief(kind)}, and only LORA can be served")
    if (start := keys.pop("init_lora_weights", True)) not in _KEEP_THE_BASE:
        raise SetupError(
            f"it has init_lora_weights {_brief(start)}, so it may have been trained on changed "
            "base weights. PEFT's save_pretrained() converts such an adapter to plain LoRA when "
            f"given path_initial_model_for_weight_conversion; or {MERGE}"
        )
    unknown = []
    for key, value in keys.items():
        if not value or key in LoraConfig.model_fields or key in _HARMLESS:
            continue
        if key in _REFUSED:
            raise SetupError(f"{key} is not supported, since {_REFUSED[key]}; {MERGE}")
        # PEFT switches each variant on with true, a list or an object. Its numbers and strings
        # only tune a variant, and it saves their defaults in every config.
        if isinstance(value, bool | list | dict):
            raise SetupError(
                f"it sets {_brief(key)}, which is unknown and may change what it computes; take "
                f"that key out of its config if it does not, or else {MERGE}"
            )
        unknown.append(key)
    if unknown and source:
        log.warning("Ignoring unknown settings of the adapter %s: %s", source, _brief(unknown))
    try:
        return LoraConfig.model_validate(keys)
    except ValidationError as error:
        first = error.errors()[0]
        raise SetupError(f"its config has a bad {first['loc'][0]}: {first['msg']}") from error


def _brief(value: object) -> str:
    return json.dumps(value)[:200]


def _model_words(name: str) -> list[str]:
    """A model's name without its owner or its folder, which may be in the hub's cache."""
    last = name.partition("/snapshots/")[0].rstrip("/").rpartition("/")[2].rpartition("--")[2]
    return [
        word for word in re.findall(r"[a-z\d]+", last.lower()) if not _OF_A_COPY.fullmatch(word)
    ]


def _matcher(pattern: str) -> Callable[[str], bool]:
    """Python's own engine would hold every thread for as long as a pattern backtracks. Pydantic's
    takes linear time, and raises SchemaError for a look-around or a back-reference."""
    schema = core_schema.str_schema(pattern=f"^(?:{pattern})$", regex_engine="rust-regex")
    return SchemaValidator(schema).isinstance_python


def _matching(names: frozenset[str] | str, modules: Collection[str]) -> set[str]:
    """A string is a regex for a whole name, and a list holds the ends of names."""
    if isinstance(names, str):
        return set(filter(_matcher(names), modules))
    starts = {module: re.finditer(r"^|\.", module) for module in modules}
    return {x for x in modules if any(x[start.end() :] in names for start in starts[x])}


def _by_pattern(key: str, values: Mapping[str, Any], modules: Collection[str]) -> dict[str, Any]:
    """A pattern is a regex for the last parts of a name, and the first that matches counts."""
    found: dict[str, Any] = {}
    for pattern, value in values.items():
        try:
            matches = _matcher(rf"(.*\.)?({pattern})")
        except SchemaError as error:
            raise SetupError(
                f"its {key} has {_brief(pattern)}, which is not a regex or needs backtracking; "
                "name the modules without look-arounds or back-references"
            ) from error
        found |= {module: value for module in modules if module not in found and matches(module)}
    return found
