"""The requests that the docs page offers. They name no model, so they run against any."""

from slipstream_server.api.json_responses import Json

_QUESTION = "What is the capital of France?"
_CHAT = [{"role": "user", "content": _QUESTION}]
_CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}},
    "required": ["city"],
    "additionalProperties": False,
}
_WEATHER = {"name": "get_weather", "description": "The weather in a city", "parameters": _CITY}
_WEATHER_QUESTION = "Is it raining in Paris?"

EXAMPLES: dict[str, dict[str, Json]] = {
    "/v1/chat/completions": {
        "A question": {"messages": _CHAT, "max_tokens": 64},
        "Streamed": {"messages": _CHAT, "max_tokens": 64, "stream": True},
        "JSON by a schema": {
            "messages": _CHAT,
            "max_tokens": 64,
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "city", "schema": _CITY},
            },
        },
        "A tool call": {
            "messages": [{"role": "user", "content": _WEATHER_QUESTION}],
            "max_tokens": 64,
            "tools": [{"type": "function", "function": _WEATHER}],
            "tool_choice": "required",
        },
    },
    "/v1/completions": {
        "A text": {"prompt": "The capital of France is", "max_tokens": 16},
        "Scoring": {"prompt": "Paris is in France.", "max_tokens": 0, "echo": True, "logprobs": 1},
    },
    "/v1/responses": {
        "A question": {"input": _QUESTION, "instructions": "Be brief.", "max_output_tokens": 64},
        "Streamed": {"input": _CHAT, "max_output_tokens": 64, "stream": True},
        "JSON by a schema": {
            "input": _QUESTION,
            "max_output_tokens": 64,
            "text": {"format": {"type": "json_schema", "name": "city", "schema": _CITY}},
        },
        "A tool call": {
            "input": _WEATHER_QUESTION,
            "max_output_tokens": 64,
            "tools": [{"type": "function", **_WEATHER}],
            "tool_choice": "required",
        },
    },
    "/v1/messages": {
        "A question": {"system": "Be brief.", "messages": _CHAT, "max_tokens": 64},
        "Streamed": {"messages": _CHAT, "max_tokens": 64, "stream": True},
        "A tool call": {
            "messages": [{"role": "user", "content": _WEATHER_QUESTION}],
            "max_tokens": 64,
            "tools": [{"name": "get_weather", "input_schema": _CITY}],
            "tool_choice": {"type": "any"},
        },
    },
    "/v1/messages/count_tokens": {"A question": {"messages": _CHAT}},
    "/v1/embeddings": {"Two texts": {"input": [_QUESTION, "Paris is in France."]}},
    "/tokenize": {"A text": {"prompt": _QUESTION}, "A chat": {"messages": _CHAT}},
    "/detokenize": {"Some ids": {"tokens": [72, 105]}},
    "/v1/load_lora_adapter": {"A folder": {"lora_name": "sql", "lora_path": "/adapters/sql"}},
    "/v1/unload_lora_adapter": {"A name": {"lora_name": "sql"}},
}
