"""What several families' descriptions have in common."""

import dataclasses
from collections.abc import Iterable, Mapping

import msgspec

from slipstream_engine.models.config import Experts, ModelConfig
from slipstream_engine.models.config_json import Json, Keys
from slipstream_engine.models.tensor_names import biases


def attention_biases(keys: Keys) -> dict[str, str]:
    return biases("query", "key", "value", "attention_out") if keys.attention_bias else {}


def with_experts(
    config: ModelConfig,
    keys: Keys,
    spellings: tuple[Mapping[str, str], ...],
    *,
    usual_count: int = 8,
    width: int | None = None,
    renormalize: bool = True,
    layers: Iterable[int] | None = None,
    transposed: bool = False,
    shared: bool = False,
) -> ModelConfig:
    count, *others = {keys.num_local_experts, keys.num_experts} - {None} or {usual_count}
    if others:
        raise ValueError("num_experts and num_local_experts differ")
    if not (chosen := tuple(range(config.layers) if layers is None else layers)):
        return config
    if not count or keys.num_experts_per_tok > count:
        raise ValueError(f"num_experts_per_tok is {keys.num_experts_per_tok}, of {count} experts")
    experts = Experts(
        count=count,
        per_token=keys.num_experts_per_tok,
        width=width or config.mlp_width,
        renormalize=renormalize,
        layers=chosen,
        spellings=spellings,
        transposed=transposed,
        shared=shared,
    )
    return dataclasses.replace(config, experts=experts)


def text_config(content: Json) -> Json:
    """The text model of a release that also sees images."""
    text = msgspec.convert(content.get("text_config", {}), Json)
    # Both configs may have this key, and transformers goes by the outer one.
    tied = {key: content[key] for key in ("tie_word_embeddings",) if key in content}
    return content | text | tied | {"model_type": f"{content['model_type']}_text"}
