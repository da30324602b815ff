"""Tunix's `BaseRollout`, over an `LLM` in the trainer's process."""

import itertools
import logging
import os
from typing import Any

import jax
import numpy as np
from flax import nnx
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutConfig, RolloutOutput

from slipstream_engine.checkpoints import huggingface
from slipstream_engine.checkpoints.locate import find_model
from slipstream_engine.checkpoints.tensors import first_of
from slipstream_engine.errors import SetupError
from slipstream_engine.models.config import ModelConfig
from slipstream_engine.options import SourceOptions
from slipstream_server.offline.llm import LLM
from slipstream_server.tunix import settings
from slipstream_server.tunix.weights import HuggingFaceWeights

log = logging.getLogger(__name__)

_TUNIX_ROPE_BASE = 1e6
# Tunix has the weights and the tokenizer, and its loss knows nothing of generation_config.json.
_FIXED = {"load_format": "dummy", "skip_tokenizer_init": True, "generation_config": "none"}


class SlipstreamRollout(BaseRollout):  # type: ignore[misc, unused-ignore]
    """Give Tunix `rollout_engine=functools.partial(SlipstreamRollout, model=..., **options)`.

    `model` supplies only the actor's config.json, and `options` are those of `LLM`. Tunix passes
    the other arguments. `llm` is the engine, which `llm.close()` frees.
    """

    def __init__(
        self,
        *,
        model: str | os.PathLike[str],
        rollout_actor: nnx.Module,
        tokenizer: Any,
        mesh: jax.sharding.Mesh,
        rollout_config: RolloutConfig,
        **options: Any,
    ) -> None:
        self._tokenizer, self._at_start, self._calls = tokenizer, rollout_config, itertools.count()
        config = _read_config(model, options)
        self._model_type = config.family
        _warn_of_another_rope(config, model)
        decided = settings.llm_options(rollout_config, config.max_positions) | _FIXED
        if twice := options.keys() & {*decided, "devices"}:
            raise ValueError(f"leave out {min(twice)}, which Tunix's config or the adapter sets")
        params = nnx.state(rollout_actor, nnx.Param)
        weights = self._weights(params)
        _check_complete(config, weights, model)
        is_float32 = all(x.dtype == np.float32 for x in jax.tree.leaves(params))
        usual = {"dtype": "float32" if is_float32 else None, "logprobs_mode": "processed_logprobs"}
        self.llm = LLM(model, devices=mesh, **usual | options | decided)
        try:
            self.llm.update_weights(weights)
        except BaseException:
            self.llm.close()
            raise

    def generate(
        self, prompts: list[str], rollout_config: RolloutConfig, **kwargs: Any
    ) -> RolloutOutput:
        """`kwargs` are further settings of `LLM.generate`.

        As with Tunix's vLLM engine, a stop token stays among the tokens, so that the model learns
        when to stop, and a `top_p` of None cuts nothing off.
        """
        shared = settings.call_settings(rollout_config, self._at_start, self.eos_id())
        seeds = settings.seeds(rollout_config, next(self._calls), len(prompts))
        encoded = [self._encode(x) for x in prompts]
        each = [{"seed": x} for x in seeds]
        results = self.llm.generate(encoded, each, use_tqdm=False, n=1, **shared, **kwargs)
        width, longest = rollout_config.max_prompt_length, max(map(len, encoded), default=0)
        if longest > width:  # Tunix's own engines widen the rows like this, and cut no prompt.
            width = 1 << (longest - 1).bit_length()
        padded = np.full((len(prompts), width), self.pad_id(), np.int32)
        for row, tokens in zip(padded, encoded, strict=True):
            row[width - len(tokens) :] = tokens
        texts = (x.token_ids[:-1] if x.finish_reason == "stop" else x.token_ids for x in results)
        logprobs = [np.array(x.logprobs, np.float32) for x in results]  # Each is [its tokens].
        return RolloutOutput(
            text=[self._tokenizer.decode(x) for x in texts],
            logits=None,
            tokens=[np.array(x.token_ids, np.int32) for x in results],
            left_padded_prompt_tokens=padded,
            logprobs=logprobs if rollout_config.return_logprobs else None,
        )

    def get_per_token_logps(
        self,
        prompt_tokens: jax.Array,  # [batch, prompt], padded on the left.
        completion_tokens: jax.Array,  # [batch, completion], padded on the right.
    ) -> jax.Array:  # [batch, completion], with 0 for padding.
        """Like Tunix's own sampler, it applies no temperature and attends to no pad token."""
        pad, completions = self.pad_id(), np.asarray(completion_tokens)
        is_scored = completions != pad  # [batch, completion]
        sequences, starts = [], []
        for prompt, completion in zip(np.asarray(prompt_tokens), completions, strict=True):
            if len(answer := completion[completion != pad]):
                sequences.append(np.concatenate([prompt[prompt != pad], answer]))
                starts.append({"prompt_logprobs_start": len(sequences[-1]) - len(answer)})
        results = self.llm.generate(
            sequences, starts, use_tqdm=False, max_tokens=0, prompt_logprobs=0
        )
        logprobs = np.zeros(completions.shape, np.float32)
        logprobs[is_scored] = [x for result in results for x in result.prompt_logprobs]
        return jax.numpy.asarray(logprobs)

    def update_params(self, params: Any, filter_types: tuple[Any, ...] | None = None) -> None:
        """Tunix has applied `filter_types` already, and the other weights stay as they are."""
        if filter_types is None and not jax.tree.leaves(params):  # They came from `model()`.
            raise ValueError("SlipstreamRollout got no parameters; it cannot honour offload_to_cpu")
        self.llm.update_weights(self._weights(params))

    def pad_id(self) -> int:
        return int(self._tokenizer.pad_id())

    def eos_id(self) -> int:
        return int(self._tokenizer.eos_id())

    def model(self) -> None:
        """Given the actor, Tunix would take the weights to be shared, and never send new ones."""

    def _weights(self, params: nnx.State) -> HuggingFaceWeights:
        flat = nnx.to_flat_state(params)
        arrays = {".".join(map(str, path)): jax.tree.leaves(x)[0] for path, x in flat}
        return HuggingFaceWeights(arrays, self._model_type)

    def _encode(self, prompt: str) -> list[int]:
        """Tunix's engines start a prompt with one BOS, whether or not its tokenizer adds one."""
        tokens, bos = list(self._tokenizer.encode(prompt)), self._tokenizer.bos_id()
        if bos is None or bos <= 0:
            return tokens
        return [bos, *itertools.dropwhile(lambda token: token == bos, tokens)]


def _read_config(model: str | os.PathLike[str], options: dict[str, Any]) -> ModelConfig:
    given = {x: str(options[x]) for x in ("revision", "hf_config_path") if options.get(x)}
    source = SourceOptions(skip_tokenizer_init=True, rope_order="auto", **given)
    try:
        return find_model(os.fspath(model), source).model_config()
    except SetupError as error:
        raise RuntimeError(str(error)) from None


def _warn_of_another_rope(config: ModelConfig, model: object) -> None:
    frequencies = config.first_attention.rope.frequencies
    actors = _TUNIX_ROPE_BASE ** -np.linspace(0, 1, len(frequencies), endpoint=False)
    if config.family in ("llama", "qwen3") and not np.allclose(frequencies, actors, atol=0):
        log.warning(
            "Tunix 0.1.7 trains this family with an unscaled RoPE base of 1,000,000, and %s has "
            "another, so the actor's logprobs will differ from the rollouts'. To match the actor, "
            "give `model` a config.json with that rope_theta.",
            model,
        )


def _check_complete(config: ModelConfig, weights: HuggingFaceWeights, model: object) -> None:
    """The engine starts with random weights, and would keep any that the actor lacks."""
    known = huggingface.float_tensors(config)
    given = {plain for name in weights if name in known for plain in known[name].holds}
    if missing := [name for name, use in known.items() if not given.issuperset(use.holds)]:
        raise ValueError(f"{model} is not the actor's model: the actor has no {first_of(missing)}")
