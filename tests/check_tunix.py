"""The adapter against Tunix's own learner and forward pass. `make test-tunix` runs it."""

import contextlib
import dataclasses
import functools
import gc
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import qwix
import transformers
from flax import nnx
from jax.sharding import Mesh
from tunix.generate.sampler import CacheConfig, Sampler
from tunix.generate.tokenizer_adapter import TokenizerAdapter
from tunix.models.gemma import model as gemma
from tunix.models.gemma3 import model as gemma3
from tunix.models.gemma4 import model as gemma4
from tunix.models.llama3 import model as llama3
from tunix.models.qwen2 import model as qwen2
from tunix.models.qwen3 import model as qwen3
from tunix.rl import common, rl_cluster
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.rollout.base_rollout import RolloutConfig

from slipstream_server.tunix import SlipstreamRollout
from tests.support import tiny_model

PAD, EOS, VOCAB = tiny_model.END_OF_TURN, tiny_model.EOS, 264
PROMPTS = ["One", "A longer prompt", "Two words", "One"]
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 8, "kv_cache_memory_bytes": "4M"}
# Tunix's Llama and Qwen3 turn by this RoPE base, whatever their config says.
THETA = 1_000_000
JSON = {
    "vocab_size": VOCAB,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-6,
}
HEADS = {"num_heads": 4, "head_dim": 8, "num_kv_heads": 2}
SIZES = HEADS | {"num_layers": 2, "embed_dim": 24, "hidden_dim": 40}
LLAMA = SIZES | {"vocab_size": VOCAB, "rope_theta": THETA, "norm_eps": 1e-6}
LLAMA_JSON = {"rope_theta": THETA, "tie_word_embeddings": False}
GEMMA = SIZES | {"num_embed": VOCAB}
GEMMA4 = GEMMA | {
    "sliding_window_size": 6,
    "global_key_size": 16,
    "attention_pattern": (gemma4.AttentionType.LOCAL_SLIDING, gemma4.AttentionType.GLOBAL),
}
GEMMA4_JSON = {
    "model_type": "gemma4_text",
    "sliding_window": 6,
    "global_head_dim": 16,
    "final_logit_softcapping": 30.0,
    "hidden_size_per_layer_input": 0,
}
# Tunix's class, its config, and the config.json of the same model.
MODELS = {
    "llama": (llama3.Llama3, llama3.ModelConfig(**LLAMA), LLAMA_JSON | {"model_type": "llama"}),
    "qwen2": (qwen2.Qwen2, qwen2.ModelConfig(**LLAMA), LLAMA_JSON | {"model_type": "qwen2"}),
    "qwen3": (
        qwen3.Qwen3,
        qwen3.ModelConfig(**LLAMA, use_tied_embedding=True),
        LLAMA_JSON | {"model_type": "qwen3", "tie_word_embeddings": True},
    ),
    "qwen3-moe": (
        qwen3.Qwen3,
        qwen3.ModelConfig(**LLAMA, num_experts=4, num_experts_per_tok=2),
        LLAMA_JSON
        | {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2}
        | {"moe_intermediate_size": 40, "norm_topk_prob": True},
    ),
    "gemma": (
        gemma.Gemma,
        gemma.ModelConfig(
            **GEMMA | {"num_kv_heads": 4},
            final_logit_softcap=None,
            use_post_attn_norm=False,
            use_post_ffw_norm=False,
            attention_types=(gemma.AttentionType.GLOBAL,) * 2,
        ),
        {"model_type": "gemma", "num_key_value_heads": 4},
    ),
    "gemma2": (
        gemma.Gemma,
        gemma.ModelConfig(
            **GEMMA,
            final_logit_softcap=30.0,
            attn_logits_soft_cap=50.0,
            use_post_attn_norm=True,
            use_post_ffw_norm=True,
            attention_types=(gemma.AttentionType.LOCAL_SLIDING, gemma.AttentionType.GLOBAL),
            sliding_window_size=64,  # Tunix misplaces a window that is narrower than a padded row.
        ),
        {"model_type": "gemma2", "sliding_window": 64, "query_pre_attn_scalar": 8},
    ),
    "gemma3": (
        gemma3.Gemma3,
        gemma3.ModelConfig(**GEMMA, sliding_window_size=6, param_dtype=jnp.float32),
        {"model_type": "gemma3_text", "sliding_window": 6, "query_pre_attn_scalar": 8},
    ),
    "gemma4": (
        gemma4.Gemma4,
        gemma4.ModelConfig(**GEMMA4, per_layer_input_dim=5),
        GEMMA4_JSON | {"hidden_size_per_layer_input": 5, "vocab_size_per_layer_input": VOCAB},
    ),
    "gemma4-moe": (
        gemma4.Gemma4,
        gemma4.ModelConfig(
            **GEMMA4,
            k_eq_v_global=True,
            num_global_kv_heads=1,
            enable_moe=True,
            num_experts=4,
            num_experts_per_tok=2,
            expert_dim=7,
            moe_dense_hidden_dim=40,
        ),
        GEMMA4_JSON
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True}
        | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 7},
    ),
}


def hf_tokenizer():
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<eot>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tiny_model.tokenizer(), **special)


def mesh_of(fsdp=1, tp=1):
    return Mesh(np.reshape(jax.devices()[: fsdp * tp], (fsdp, tp)), ("fsdp", "tp"))


def randomize(actor, seed):
    """Tunix starts norms and biases at one value, which would hide a mix-up among them."""
    rng = np.random.default_rng(seed)

    def draw(path, x):
        # Tunix applies this gain before Gemma 4's router, unlike transformers. If it is even, the
        # router's own norm undoes it.
        if "moe_pre_ffw_norm" in jax.tree_util.keystr(path):
            return jnp.full(x.shape, rng.uniform(0.5, 1.5))
        values = rng.uniform(0.5, 1.5, x.shape) if x.ndim == 1 else rng.normal(0, 0.3, x.shape)
        return jnp.asarray(values.astype(np.float32))

    nnx.update(actor, jax.tree.map_with_path(draw, nnx.state(actor, nnx.Param)))
    return actor


def actor_of(name):
    kind, config, _ = MODELS[name]
    return randomize(nnx.eval_shape(lambda: kind(config, rngs=nnx.Rngs(0))), seed=0)


def folder_of(name, folder, **changes):
    (folder / "config.json").write_text(json.dumps(JSON | MODELS[name][2] | changes))
    # The trainer's loss knows nothing of these, so the rollout must not apply them.
    defaults = {"top_k": 3, "repetition_penalty": 1.5, "eos_token_id": list(range(100))}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    return folder


def rollout_of(actor, folder, config=None, **options):
    return SlipstreamRollout(
        model=folder,
        rollout_actor=actor,
        tokenizer=TokenizerAdapter(hf_tokenizer()),
        mesh=options.pop("mesh", mesh_of()),
        rollout_config=config or RolloutConfig(),
        **SMALL | options,
    )


def config_of(**changes):
    usual = {"max_tokens_to_generate": 8, "max_prompt_length": 16, "return_logprobs": True}
    return RolloutConfig(**usual | {"temperature": 0.7, "seed": 0} | changes)


def padded(rows, value):
    return np.array([np.pad(x, (0, 8 - len(x)), constant_values=value) for x in rows])


def tunix_logprobs(actor, output, temperature):
    prompts, completions = output.left_padded_prompt_tokens, padded(output.tokens, PAD)
    found = common.compute_per_token_logps(
        *nnx.split(actor), prompts, completions, PAD, EOS, temperature=temperature
    )
    return np.where(completions == PAD, 0, found)


def check_agreement(rollout, actor):
    # Tunix would mask a pad token that was sampled, so one ends the answer. Rows end unevenly.
    output = rollout.generate(PROMPTS, config_of(eos_tokens=[PAD, *range(20)]))
    completions = padded(output.tokens, PAD)
    sampled = np.where(completions == PAD, 0, padded(output.logprobs, 0))
    np.testing.assert_allclose(sampled, tunix_logprobs(actor, output, 0.7), atol=1e-3)
    scored = rollout.get_per_token_logps(output.left_padded_prompt_tokens, jnp.array(completions))
    np.testing.assert_allclose(scored, tunix_logprobs(actor, output, 1.0), atol=1e-3)
    return output


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    actor = actor_of("llama")
    rollout = rollout_of(actor, folder_of("llama", tmp_path_factory.mktemp("llama")))
    with rollout.llm:
        yield rollout, actor


@contextlib.contextmanager
def cluster_of(folder, mesh, options, max_steps=3, **changes):
    training = rl_cluster.RLTrainingConfig(
        actor_optimizer=optax.adam(1e-2), eval_every_n_steps=100, max_steps=max_steps
    )
    config = rl_cluster.ClusterConfig(
        role_to_mesh=dict.fromkeys(rl_cluster.Role, mesh),
        rollout_engine=functools.partial(SlipstreamRollout, model=folder, **SMALL | options),
        rollout_config=config_of(),
        training_config=training,
        **changes,
    )
    cluster = rl_cluster.RLCluster(
        actor=actor_of("llama"),
        reference=actor_of("llama"),
        tokenizer=hf_tokenizer(),
        cluster_config=config,
    )
    with cluster.rollout.llm:
        yield cluster


@pytest.mark.parametrize(
    ("shape", "iterations", "options"),
    [((1, 1), 1, {}), ((2, 2), 2, {"cpu_kernels": "reference"})],
    ids=["one device", "four devices, scoring old logprobs and writing as on a TPU"],
)
def test_the_grpo_learner_takes_three_steps(tmp_path, shape, iterations, options):
    def letters(prompts, completions, **_):
        return [sum(map(str.isalpha, text)) / 8 for text in completions]

    folder = folder_of("llama", tmp_path)
    with cluster_of(folder, mesh_of(*shape), options, max_steps=3 * iterations) as cluster:
        grpo = GRPOConfig(num_generations=4, num_iterations=iterations, beta=0.04)
        learner = GRPOLearner(rl_cluster=cluster, reward_fns=letters, algo_config=grpo)
        learner.train([{"prompts": np.array(PROMPTS[:2])} for _ in range(3)])
        assert cluster.global_steps == 3
        assert cluster.actor_trainer.train_steps == 3 * iterations
        assert cluster.rollout.llm.weights_version == 1 + 3  # One is from the start.
        trained = cluster.actor_trainer.model
        output = check_agreement(cluster.rollout, trained)
        before, after = (tunix_logprobs(x, output, 1.0) for x in (actor_of("llama"), trained))
        assert abs(after - before).max() > 0.1


@pytest.mark.parametrize("name", MODELS)
def test_logprobs_agree_with_tunix_after_an_update(tmp_path, name):
    actor = actor_of(name)
    rollout = rollout_of(actor, folder_of(name, tmp_path))
    with rollout.llm:
        check_agreement(rollout, actor)
        rollout.update_params(nnx.state(randomize(actor, seed=1), nnx.Param), (nnx.Param,))
        check_agreement(rollout, actor)


@pytest.mark.parametrize("width", [16, 4])
def test_greedy_answers_are_those_of_tunix_s_sampler(llama, width):
    rollout, actor = llama
    cache = CacheConfig(cache_size=32, num_layers=2, num_kv_heads=2, head_dim=8)
    sampler = Sampler(actor, hf_tokenizer(), cache)
    stop = int(sampler(PROMPTS, 8, max_prompt_length=width).tokens[0][3])
    expected = sampler(PROMPTS, 8, max_prompt_length=width, eos_tokens=[stop])
    for greedy in ({"temperature": 0}, {"top_k": 1}, {"top_p": 1e-6}):
        config = config_of(max_prompt_length=width, eos_tokens=[stop], **greedy)
        output = rollout.generate(PROMPTS, dataclasses.replace(config, return_logprobs=False))
        assert (output.text, output.logprobs) == (expected.text, None)
        assert list(output.tokens[0]) == [*expected.tokens[0], stop]
        assert np.array_equal(output.left_padded_prompt_tokens, expected.padded_prompt_tokens)


def test_a_seed_repeats_a_run_but_no_answer_within_it(tmp_path):
    def run(seed):
        rollout = rollout_of(actor_of("llama"), folder_of("llama", tmp_path))
        with rollout.llm:
            outputs = [rollout.generate(["One"] * 4, config_of(seed=seed)) for _ in range(2)]
        return [tuple(tokens) for output in outputs for tokens in output.tokens]

    first = run(jax.random.key(1))
    assert len(set(first)) == 8
    assert run(jax.random.PRNGKey(1)) == first != run(jax.random.key(2))


def test_an_update_holds_no_second_copy_of_the_model(llama, monkeypatch):
    rollout, actor = llama

    def live_bytes():
        gc.collect()
        return sum(x.nbytes for x in jax.live_arrays())

    def read(weights):
        extra.extend(live_bytes() - before for _ in weights.values())

    extra, before = [], live_bytes()
    monkeypatch.setattr(rollout.llm, "update_weights", read)
    rollout.update_params(nnx.state(actor))
    assert max(extra) == actor.lm_head.w[...].nbytes


def test_completions_of_only_padding_score_zero(llama):
    scored = llama[0].get_per_token_logps(jnp.array([[PAD, 5]]), jnp.array([[PAD, PAD]]))
    assert scored.tolist() == [[0, 0]]


def test_the_config_s_engine_settings_apply(tmp_path):
    actor, folder = actor_of("llama"), folder_of("llama", tmp_path)
    config = config_of(data_type=jnp.bfloat16, kv_cache_size=20)
    rollout = rollout_of(actor, folder, config)
    with rollout.llm:
        output = rollout.generate(["One"], config)
        gap = abs(padded(output.logprobs, 0) - tunix_logprobs(actor, output, 0.7)).max()
        assert 1e-3 < gap < 0.5
        with pytest.raises(ValueError, match="maximum context length is 20 tokens"):
            rollout.generate(PROMPTS, config)
    with pytest.raises(ValueError, match="needs 4 devices"):
        rollout_of(actor, folder, config_of(tensor_parallel_size=2, data_parallel_size=2))


@pytest.mark.parametrize(
    ("config", "options", "changes", "message"),
    [
        ({"expert_parallel_size": 2}, {}, {}, "cannot honour .* expert_parallel_size"),
        ({"rollout_vllm_hbm_utilization": 0.5}, {}, {}, "honour .* rollout_vllm_hbm_utilization"),
        ({"data_type": jnp.bfloat16}, {"dtype": "float32"}, {}, "leave out dtype"),
        ({}, {"load_format": "auto"}, {}, "leave out load_format"),
        ({}, {}, {"num_hidden_layers": 3}, r"the actor has no model\.layers\.2\."),
        ({}, {}, {"attention_bias": True}, r"the actor has no .*_proj\.bias"),
        ({}, {}, {"intermediate_size": 48}, r"mlp\.down_proj\.weight has shape \[24, 40\]"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, config, options, changes, message):
    folder = folder_of("llama", tmp_path, **changes)
    with pytest.raises(ValueError, match=message):
        rollout_of(actor_of("llama"), folder, RolloutConfig(**config), **options)


def test_a_later_config_cannot_change_the_engine(llama):
    with pytest.raises(ValueError, match="tensor_parallel_size cannot change"):
        llama[0].generate(PROMPTS, config_of(tensor_parallel_size=2))


def test_a_lora_actor_is_refused(tmp_path):
    actor, provider = actor_of("llama"), qwix.LoraProvider(module_path=".*q_proj", rank=2, alpha=2)
    actor = qwix.apply_lora_to_model(actor, provider, rngs=nnx.Rngs(0), **actor.get_model_input())
    with pytest.raises(ValueError, match=r"q_proj\.w_lora_a is a LoRA factor"):
        rollout_of(actor, folder_of("llama", tmp_path))


def test_another_kind_of_model_is_refused(tmp_path):
    with pytest.raises(ValueError, match="knows no parameter bias"):
        rollout_of(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), folder_of("llama", tmp_path))


def test_offloading_is_refused(tmp_path):
    folder = folder_of("llama", tmp_path)
    with (
        pytest.raises(ValueError, match="cannot honour offload_to_cpu"),
        cluster_of(folder, mesh_of(), {}, offload_to_cpu=True) as cluster,
    ):
        cluster.generate(PROMPTS)


@pytest.mark.parametrize("theta", [THETA, 1e5])
def test_a_rope_that_the_actor_lacks_is_warned_of(tmp_path, caplog, theta):
    with rollout_of(actor_of("llama"), folder_of("llama", tmp_path, rope_theta=theta)).llm:
        assert ("RoPE base" in caplog.text) == (theta != THETA)
