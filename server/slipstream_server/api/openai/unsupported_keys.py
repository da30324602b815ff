"""Keys that change the output in well-known APIs, or on only some of our routes.

They are those of OpenAI, vLLM, SGLang, TGI, transformers, llama.cpp, Ollama, Anthropic, Gemini,
Mistral, Cohere and OpenRouter. A route that has one of them as a field does not look it up here.
"""

from typing import Any

from slipstream_server.service.unknown_keys import UnsupportedKey, use_instead


def _each(names: str, entry: UnsupportedKey = UnsupportedKey()) -> dict[str, UnsupportedKey]:  # noqa: B008  (A tuple.)
    return dict.fromkeys(names.split(), entry)


def _unless(*neutral: Any) -> UnsupportedKey:
    return UnsupportedKey(neutral)


def _advise(advice: str) -> UnsupportedKey:
    return UnsupportedKey(advice=advice)


_ANY_VALUE = UnsupportedKey(neutral=())  # Even a false or empty one asks for something.
_MEDIA = _each(
    "attachments audio_data audio_url audios experimental_attachments file files image image_data "
    "image_url image_urls images input_audio multi_modal_data video video_data video_url videos",
    _advise("this server takes only text"),
) | {"audio": _ANY_VALUE}
_NOT_STORED = _advise("nothing is stored, so send the whole history")
_VERBOSITY = {"verbosity": UnsupportedKey(("medium",), "say in the prompt how long to answer")}

_OTHER_NAMES = {
    **_each(
        "max_gen_len max_gen_toks max_length max_new_tokens max_output_tokens max_tokens_to_sample",
        use_instead("max_tokens"),
    ),
    **_each("n_predict num_predict", use_instead("max_tokens", -1)),
    **_each("min_length min_new_tokens", use_instead("min_tokens", 0)),
    **_each(
        "antiprompt end_sequences stop_sequence stop_sequences stop_strings stop_words "
        "stopping_strings until",
        use_instead("stop"),
    ),
    **_each("eos_token_id stop_ids stop_tokens", use_instead("stop_token_ids")),
    "ban_eos_token": use_instead("ignore_eos", False),
    "logit_biases": use_instead("logit_bias"),
    "chat_template_args": use_instead("chat_template_kwargs"),
    "tool_config": use_instead("tool_choice"),
    **_each("random_seed sampling_seed", use_instead("seed")),
    **_each(
        "best_of candidate_count n_cmpl num_generations num_return_sequences num_samples",
        use_instead("n", 1),
    ),
    "temp": use_instead("temperature"),
    # A false one equals a temperature of 0.
    "do_sample": UnsupportedKey((True,), "set temperature to 0 for a greedy answer", "temperature"),
    "k": use_instead("top_k", 0),
    "p": use_instead("top_p"),
    "rep_pen": use_instead("repetition_penalty", 1),
    "regex": use_instead("guided_regex"),
    **_each("choice choices", use_instead("guided_choice")),
    **_each(
        "json json_schema output_schema response_json_schema response_schema schema",
        use_instead("guided_json", False),
    ),
    **_each(
        "format guided_decoding guided_json_object json_mode json_object output_config "
        "output_format response_mime_type text",
        use_instead("response_format", False, "text/plain", {"format": {"type": "text"}}),
    ),
    **_each(
        "logprobs n_probs response_logprobs return_logprob top_logprobs top_logprobs_num "
        "top_n_tokens",
        _advise("use logprobs on /v1/completions, or with top_logprobs on /v1/chat/completions"),
    ),
    **_each(
        "enable_thinking prompt_mode reasoning reasoning_effort think thinking thinking_config",
        UnsupportedKey(
            ({},), "use reasoning_effort in a chat, or reasoning.effort on /v1/responses"
        ),
    ),
    "include_usage": _advise("put it inside stream_options"),
    **_each(
        "extra_body generation_config inference_config nvext options parameters sampling_params",
        _advise("put each setting at the top of the body"),
    ),
}

_INPUTS = {
    **_each(
        "instructions preamble system system_instruction system_message system_prompt",
        _advise("send a message with the role system"),
    ),
    **_each(
        "chat_history contents context history input input_ids inputs messages prompt "
        "prompt_token_ids",
        _advise("/v1/completions takes a prompt, a chat its messages, and /v1/responses an input"),
    ),
    **_each("chat_template_kwargs continue_final_message tools", _advise("it is for a chat")),
    "add_generation_prompt": UnsupportedKey((True,), "it is for /v1/chat/completions"),
    "tool_choice": UnsupportedKey(("auto", "none"), "it is for a chat"),
    "echo": _advise("it is for /v1/completions"),
    **_each("cached_content conversation previous_response_id", _NOT_STORED),
    **_each("chat_template documents input_embeds prompt_embeds raw suffix template"),
    **_MEDIA,
}

_FEATURES = {
    # Samplers.
    **_each(
        "bad_words bad_words_ids banned_strings banned_tokens custom_logit_processor "
        "dry_multiplier dynamic_temperature dynatemp_range epsilon_cutoff eta_cutoff "
        "logits_processors mirostat mirostat_mode negative_prompt no_repeat_ngram_size "
        "penalty_alpha sequence_bias stop_regex suppress_tokens token_healing top_a "
        "begin_suppress_tokens forced_eos_token_id max_time top_h use_beam_search watermark "
        "xtc_probability"
    ),
    **_each("guidance_scale length_penalty num_beams tfs tfs_z typ_p typical_p", _unless(1)),
    "allowed_token_ids": _ANY_VALUE,
    "repeat_last_n": _unless(-1),
    "top_n_sigma": _unless(-1, 0),
    # Structured output.
    **_each("ebnf grammar guided_grammar guided_whitespace_pattern structural_tag"),
    # What a reply holds.
    **_each(
        "return_full_text return_hidden_states return_token_ids return_tokens "
        "return_tokens_as_token_ids"
    ),
    "no_stop_trim": use_instead("include_stop_str_in_output", False),
    **_each("include_reasoning separate_reasoning spaces_between_special_tokens", _unless(True)),
    **_each("reasoning_budget thinking_budget thinking_token_budget", _unless(-1)),
    **_each("modalities response_modalities", _unless(["text"], ["TEXT"])),
    "reasoning_format": _unless("auto", "deepseek", "parsed"),
    **_VERBOSITY,
    # What is done to a prompt.
    **_each("context_management transforms truncate", _advise("shorten the input yourself")),
    "truncate_prompt_tokens": UnsupportedKey((), "shorten the input yourself"),
    "truncation": UnsupportedKey(("disabled",), "shorten the input yourself"),
    **_each("add_bos_token add_special", use_instead("add_special_tokens", True)),
    "add_special_tokens": UnsupportedKey(),
    **_each(
        "adapter_id lora lora_adapter_id lora_path lora_request",
        UnsupportedKey((), "give the adapter's name as model"),
    ),
    # Whole features.
    **_each("enable_search functions mcp_servers plugins safe_prompt search_parameters"),
    "function_call": _unless("none", "auto"),
    "web_search_options": _ANY_VALUE,
    "background": _advise("wait for the reply, or stream it"),
    "moderation": UnsupportedKey((), "there is no moderation model"),
}

IN_A_BODY = _OTHER_NAMES | _INPUTS | _FEATURES

IN_AN_EMBEDDING = {
    **_MEDIA,
    **_each("inputs messages prompt texts", use_instead("input")),
    **_each("output_dimension output_dimensionality", use_instead("dimensions")),
    **_each("input_type instruction prompt_name task", _advise("put the instruction in the input")),
    **_each("truncate truncation", _advise("shorten the input yourself")),
    "truncate_prompt_tokens": UnsupportedKey((), "shorten the input yourself"),
    **_each("normalize use_activation", UnsupportedKey((), "the model's modules.json decides")),
    **_each("embed_dtype output_dtype", _unless("float", "float32")),
    "endianness": _unless("little", "native"),
    "stream": UnsupportedKey(),
}
IN_A_MESSAGE = {
    **_MEDIA,
    **_each("parts text", use_instead("content")),
    **_each("partial prefix", _advise("use continue_final_message")),
    "function_call": use_instead("tool_calls"),
    "tools": _advise("put them at the top of the body"),
    **_each("tool_call_id tool_calls", _advise("use function_call items, and their outputs")),
}
IN_A_PART = _MEDIA
BESIDE_A_FUNCTION = _each(
    "args arguments description input_schema parameters strict", _advise("put it inside function")
)
IN_A_FUNCTION = {
    **_each("arguments input_schema json_schema params schema", use_instead("parameters")),
    "function": _advise("this route takes a function's keys beside its type"),
}
IN_A_CALL = _each("args input parameters", use_instead("arguments"))
IN_REASONING = {
    **_each("budget_tokens max_tokens", UnsupportedKey((), "no budget is enforced")),
    "enabled": UnsupportedKey((True,), "use the effort none"),
    "exclude": UnsupportedKey(),
}
IN_TEXT = _VERBOSITY | _each("json_schema schema type", _advise("put it inside format"))

# These name an end user or a part of the cache, as OpenAI's `user` does, and are honoured.
CACHE_NAMES = ("cache_key", "extra_key", "prompt_cache_isolation_key", "user_id")
