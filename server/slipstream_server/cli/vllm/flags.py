"""What becomes of each flag and value of vLLM's that is not also ours.

A flag is accepted with no effect only if it changes neither what is answered nor who may ask. Any
other that we lack is refused, with what to do instead.
"""

import json
from collections.abc import Callable, Mapping
from typing import NamedTuple


class NoEffect(NamedTuple):
    reason: str


class Refused(NamedTuple):
    advice: str


class TakenAs(NamedTuple):
    value: str
    notice: str | None = None  # For a value that is only the nearest that we have.


Verdict = NoEffect | Refused
Judge = Callable[[str], Verdict]

SHORT = {
    "-tp": "--tensor-parallel-size",
    "-dp": "--data-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-q": "--quantization",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "-asc": "--api-server-count",
    "-sc": "--speculative-config",
    "-cc": "--compilation-config",
    "-O": "--optimization-level",
    "-ep": "--enable-expert-parallel",
}
# Each of these switches is the opposite of one of ours.
OPPOSITES = {
    "--disable-log-requests": "--enable-log-requests",
    "--disable-uvicorn-access-log": "--enable-log-requests",
}


def _each(verdicts: Mapping[str, Verdict | Judge]) -> dict[str, Verdict | Judge]:
    return {f"--{name}": each for names, each in verdicts.items() for name in names.split()}


def _only(values: str, accepted: NoEffect, refused: Refused) -> Judge:
    return lambda value: accepted if value in values.split() else refused


def _json_object(text: str) -> dict[str, object]:
    if not isinstance(found := json.loads(text), dict):
        raise ValueError("it must be a JSON object")
    return found


def _media_limits(text: str) -> Verdict:
    limits = (x.get("count") if isinstance(x, dict) else x for x in _json_object(text).values())
    return _TEXT_ONLY if all(limit == 0 for limit in limits) else _NO_MEDIA


def _additional_config(text: str) -> Verdict:
    keys = _json_object(text).keys() - {"sharding", "compilation_sizes"}
    if "quantization" in keys:
        return Refused("there is no Qwix quantization; pass --quantization w8a8, int8 or int4")
    if keys:
        return Refused(f"there is nothing like its key {min(keys)!r}; leave that out")
    return NoEffect("buckets are chosen for you, and --tensor-parallel-size sets the sharding")


_COMPILED = NoEffect("every program is compiled by XLA before the server is ready")
_NO_CODE = NoEffect("no code of a model's is ever run, and a model that needs some is refused")
_TEXT_ONLY = NoEffect("only text is served")
_NO_MEDIA = Refused("images, audio and video are not served; leave it out to serve text")
_GRAMMARS = NoEffect("llguidance enforces every structured output")
_FROM_FILES = NoEffect("the model's own files say whether it generates or embeds")
_NO_HEADS = Refused("classifiers, rerankers and reward models are not served; leave it out")
_PROXY = Refused("the server has no such setting; put a proxy in front that does it")
_NO_PLUGINS = Refused("no plug-in is loaded; leave it out")
_ANY_CORS = _only('["*"] *', NoEffect("--allowed-origins allows any method and header"), _PROXY)
_IN_REQUESTS = "send those values with each request"
_SPLIT = "use --tensor-parallel-size, with --nnodes for several hosts"
_ONE_STAGE = NoEffect("1 is the only size")

# These take no value, and each also has a --no- form.
SWITCHES = _each(
    {
        "trust-remote-code": _NO_CODE,
        "enforce-eager": _COMPILED,
        "enable-auto-tool-choice": NoEffect("tool calls are always parsed"),
        "enable-chunked-prefill": NoEffect(
            "prompts are always chunked, to --max-num-batched-tokens"
        ),
        "async-scheduling": NoEffect("the host always runs one step ahead"),
        "enable-expert-parallel": NoEffect("the experts' width decides how they are split"),
        "enable-reasoning": NoEffect("reasoning is parsed, unless --reasoning-parser is none"),
        "use-v2-block-manager": NoEffect("there is one manager of the KV cache"),
        "disable-async-output-proc": NoEffect("the host always runs one step ahead"),
        "enable-eplb": NoEffect("experts never move between devices"),
        "disable-custom-all-reduce disable-cascade-attn enable-flashinfer-autotune": NoEffect(
            "it is for CUDA's kernels"
        ),
        "language-model-only disable-chunked-mm-input skip-mm-profiling": _TEXT_ONLY,
        "disable-mm-preprocessor-cache": _TEXT_ONLY,
        "log-error-stack": NoEffect("a fault's stack is always logged"),
        "enable-prompt-tokens-details": NoEffect("usage always has the cached tokens"),
        "enable-request-id-headers": NoEffect("every reply has an X-Request-Id"),
        "enable-tokenizer-info-endpoint": NoEffect("/tokenizer_info is always served"),
        "disable-frontend-multiprocessing": NoEffect("replicas always have processes of their own"),
        "disable-hybrid-kv-cache-manager": NoEffect("each kind of layer always has its own cache"),
        "use-tqdm-on-load": NoEffect("a terminal always shows the progress"),
        "fully-sharded-loras": NoEffect("adapters are split as the weights are"),
        "allow-credentials disable-fastapi-docs enable-ssl-refresh": _PROXY,
        "enable-sleep-mode": Refused("only the LLM class sleeps; call its sleep()"),
        "enable-prompt-embeds": Refused("a prompt is text or token ids; leave it out"),
        "enable-force-include-usage": Refused("send stream_options.include_usage instead"),
        "return-tokens-as-token-ids": Refused("send return_token_ids with each request"),
        "trust-request-chat-template": Refused("give the template with --chat-template"),
        "enable-log-outputs": Refused("the log never has a request's text; log it in a proxy"),
        "calculate-kv-scales": Refused("--kv-cache-dtype int8 finds its own scales; leave it out"),
        "disable-sliding-window": Refused("set --max-model-len to the window's length instead"),
        "enable-server-load-tracking": Refused("there is no /load; read /metrics"),
        "exclude-tools-when-tool-choice-none": Refused("leave the tools out of those requests"),
        "headless": Refused("give each host the same command, with its own --node-rank"),
        "enable-metrics": Refused("`serve` always has /metrics, and a batch opens no port"),
    }
)

VALUED = _each(
    {
        "compilation-config optimization-level max-seq-len-to-capture": _COMPILED,
        "cudagraph-capture-sizes cuda-graph-sizes max-cudagraph-capture-size": _COMPILED,
        "code-revision": _NO_CODE,
        "swap-space preemption-mode": NoEffect(
            "a preempted sequence is recomputed, and never swapped out"
        ),
        "distributed-executor-backend data-parallel-backend": NoEffect(
            "the server starts its own processes"
        ),
        "num-scheduler-steps": NoEffect("the host always runs one step ahead"),
        "attention-backend moe-backend": NoEffect(
            "--tpu-kernels and --cpu-kernels choose the kernels"
        ),
        "guided-decoding-backend": _GRAMMARS,
        "uvicorn-log-level": NoEffect("--no-enable-log-requests quietens the log"),
        "disable-access-log-for-endpoints": NoEffect("probes and /metrics are never logged"),
        "prefix-caching-hash-algo": NoEffect("prefixes are always hashed with BLAKE2"),
        "stream-interval": NoEffect("tokens are sent as soon as a client can take them"),
        "ignore-patterns": NoEffect("only the files that are needed are downloaded"),
        "output-tmp-dir": NoEffect("replies go straight to the output file"),
        "max-log-len": NoEffect("the log never has a request's text"),
        "max-parallel-loading-workers safetensors-load-strategy": NoEffect(
            "tensors load one by one"
        ),
        "mm-processor-cache-gb mm-processor-cache-type mm-encoder-tp-mode": _TEXT_ONLY,
        "limit-mm-per-prompt": _media_limits,
        "additional-config": _additional_config,
        "structured-outputs-config": lambda text: (
            _GRAMMARS
            if _json_object(text).keys() <= {"backend"}
            else Refused("only its key backend can be given; see --reasoning-parser")
        ),
        "runner": _only("auto generate pooling", _FROM_FILES, _NO_HEADS),
        "convert": _only("auto none embed", _FROM_FILES, _NO_HEADS),
        "task": _only("auto generate embed embedding", _FROM_FILES, _NO_HEADS),
        "pipeline-parallel-size": _only(
            "1", _ONE_STAGE, Refused(f"there is no pipeline parallelism; {_SPLIT}")
        ),
        "decode-context-parallel-size prefill-context-parallel-size": _only(
            "1", _ONE_STAGE, Refused(f"there is no context parallelism; {_SPLIT}")
        ),
        "lora-dtype": _only(
            "auto",
            NoEffect("adapters have the model's --dtype"),
            Refused("adapters have the model's --dtype; leave it out"),
        ),
        "mamba-cache-dtype mamba-ssm-cache-dtype": _only(
            "auto float32",
            NoEffect("a recurrent state is always float32"),
            Refused("a recurrent state is always float32; leave it out"),
        ),
        "cpu-offload-gb": _only(
            "0 0.0",
            NoEffect("weights stay on the device"),
            Refused("weights stay on the device; make them fit with --quantization"),
        ),
        "tokenizer-mode": _only(
            "auto hf slow",
            NoEffect("the model's tokenizer file is read as it is"),
            Refused("only tokenizer.json and tokenizer.model are read; name one with --tokenizer"),
        ),
        "config-format": _only(
            "auto hf",
            NoEffect("config.json is always read"),
            Refused("only config.json is read; name one with --hf-config-path"),
        ),
        "model-impl": _only(
            "auto vllm",
            NoEffect("there is one implementation"),
            Refused("only the built-in families are served; leave it out"),
        ),
        "chat-template-content-format": _only(
            "auto string",
            NoEffect("a template always gets a message's text as a string"),
            Refused("a template always gets a message's text as a string; leave it out"),
        ),
        "response-role": _only(
            "assistant",
            NoEffect("the role is always assistant"),
            Refused("the role is always assistant; leave it out"),
        ),
        "mm-processor-kwargs media-io-kwargs": _NO_MEDIA,
        "allowed-local-media-path allowed-media-domains": _NO_MEDIA,
        "kv-transfer-config kv-events-config kv-offloading-size": Refused(
            "the KV cache is neither offloaded nor sent between servers; leave it out, and "
            "enlarge the cache with --kv-cache-dtype int8"
        ),
        "hf-overrides rope-scaling rope-theta": Refused(
            "put those values in a copy of config.json, and name it with --hf-config-path"
        ),
        "override-generation-config": Refused(
            f"{_IN_REQUESTS}, or put them in the model's generation_config.json"
        ),
        "default-chat-template-kwargs": Refused(
            f"{_IN_REQUESTS} as chat_template_kwargs, or set them in a --chat-template"
        ),
        "pooler-config override-pooler-config": Refused(
            "the pooling is read from the model's sentence-transformers files; edit those"
        ),
        "tokenizer-revision": Refused("download that revision, and name it with --tokenizer"),
        "hf-token": Refused("a token would show in the list of processes; set HF_TOKEN"),
        "num-gpu-blocks-override": Refused("size the cache with --kv-cache-memory-bytes"),
        "long-prefill-token-threshold max-num-partial-prefills max-long-partial-prefills": Refused(
            "bound a step's prompt tokens with --max-prefill-beside-decodes"
        ),
        "data-parallel-size-local data-parallel-rank data-parallel-start-rank "
        "data-parallel-address data-parallel-rpc-port": Refused(
            "replicas share one host; run a server on each host, behind a load balancer"
        ),
        "speculative-model num-speculative-tokens ngram-prompt-lookup-max "
        "ngram-prompt-lookup-min": Refused("give it as a key of --speculative-config"),
        "model-loader-extra-config": Refused("the loader has no settings; leave it out"),
        "log-config-file": Refused("the log goes to stderr; choose its form with --log-format"),
        "ssl-ca-certs ssl-cert-reqs ssl-ciphers root-path uds middleware": _PROXY,
        "allowed-methods allowed-headers": _ANY_CORS,
        "logits-processors logits-processor-pattern scheduler-cls": _NO_PLUGINS,
        "tool-parser-plugin reasoning-parser-plugin worker-cls worker-extension-cls": _NO_PLUGINS,
        "otlp-traces-endpoint collect-detailed-traces": Refused(
            "no traces are exported; use --log-format json"
        ),
        "profiler-config": Refused("use --profile-dir"),
    }
)


def _values(meanings: Mapping[str, TakenAs | Verdict]) -> dict[str, TakenAs | Verdict]:
    return {value: each for values, each in meanings.items() for value in values.split()}


# These values of --quantization name a way of storing weights, which only a checkpoint can have.
STORED_FORMATS = "awq awq_marlin gptq gptq_marlin compressed-tensors mxfp4 moe_wna16"
# Some values of these flags say whether the model embeds, which only its files can decide.
TASK_FLAGS = ("--runner", "--convert", "--task")
ASKS_FOR_EMBEDDINGS = {"generate": False, "pooling": True, "embed": True, "embedding": True}
# vLLM's values for flags that we share. One with no effect leaves the flag at its default.
VALUES = {
    "--dtype": _values(
        {
            "half float16": TakenAs("bfloat16", "there is no float16, which a TPU lacks"),
            "float": TakenAs("float32"),
        }
    ),
    "--kv-cache-dtype": _values(
        {
            "fp8 fp8_e4m3 fp8_e5m2 fp8_per_token_head": TakenAs(
                "int8", "that is the 8-bit cache here, and it rounds in another way"
            ),
            "int8_per_token_head": TakenAs("int8"),
            "bfloat16": TakenAs("auto"),
            "float16": TakenAs("auto", "there is no float16, which a TPU lacks"),
        }
    ),
    "--quantization": _values(
        {
            "None": TakenAs("none"),
            "tpu_int8": TakenAs("int8"),
            "fp8": TakenAs("int8", "those are the 8-bit weights here, and round in another way"),
            STORED_FORMATS: NoEffect("the checkpoint's config says how it is quantized"),
        }
    ),
    "--load-format": _values(
        {
            "hf safetensors": TakenAs("auto"),
            "fastsafetensors runai_streamer": NoEffect("there is one reader of safetensors"),
        }
    ),
    "--max-model-len": _values(
        {"-1 auto": NoEffect("the default is the longest context that fits")}
    ),
    "--max-logprobs": _values({"-1": Refused("there is always a limit; give a number")}),
    "--generation-config": _values({"vllm": TakenAs("none")}),
    "--device": _values({"cuda": TakenAs("gpu")}),
    "--tool-call-parser": _values(
        {"llama4_json": TakenAs("llama3_json"), "mimo": TakenAs("qwen3_xml")}
    ),
    "--reasoning-parser": _values({"mimo": TakenAs("qwen3")}),
}
