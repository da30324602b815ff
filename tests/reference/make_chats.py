"""Writes chats/NAME.json: transformers' prompts and greedy answers for a larger trained model.

Run it from the project's root, in an environment with torch, transformers and 8 GB of memory:

    python -m tests.reference.make_chats granite
    python -m tests.reference.make_chats smollm3

`own_syntax` in place of a model writes only prompts, for the templates in support/own_syntax.py.
"""

import json
import sys
from pathlib import Path

import torch
import transformers

from tests.reference import WEATHER, with_fixed_date
from tests.support import own_syntax


def user(text):
    return {"role": "user", "content": text}


def system(text):
    return {"role": "system", "content": text}


def with_result(call):
    """Neither template shows `tool_calls`, so transformers is given the call as it was written."""
    result = {"role": "tool", "content": '{"celsius": 17, "sky": "rain"}'}
    return [ASK, {"role": "assistant", "content": call}, result]


ASK = user("What is the weather in Paris?")
CALL = '{"name": "get_weather", "arguments": {"city": "Paris"}}'
PLANETS = [
    user("Name a planet."),
    {"role": "assistant", "content": "Mars is a planet."},
    user("What colour is it, and why?"),
]
ODD = user("Répète : « café ☕ 日本語 », puis calcule 1234 + 56.")
GRANITE = {
    "code": {"messages": [user("Write a Python function that reverses a string.")]},
    "odd": {"messages": [ODD]},
    "turns": {"messages": [system("You answer in one short sentence."), *PLANETS]},
    "call": {"messages": [ASK], "tools": [WEATHER]},
    "result": {"messages": with_result(f"<|tool_call|>[{CALL}]"), "tools": [WEATHER]},
}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
SMOLLM3 = {
    "short": {"messages": [system("/no_think"), user("Why is the sky blue?")]},
    "odd": {"messages": [ODD]},
    "turns": {"messages": [system("Be brief. /think"), *PLANETS], **NO_THINKING},
    "override": {"messages": [system("Be brief. /system_override"), *PLANETS]},
    "call": {"messages": [ASK], "tools": [WEATHER]},
    "result": {
        "messages": with_result(f"<tool_call>\n{CALL}\n</tool_call>"),
        "tools": [WEATHER],
        **NO_THINKING,
    },
}
# Each model, its dtype, its chats, and those of them that it answers.
MODELS = {
    "granite": ("ibm-granite/granite-3.1-1b-a400m-instruct", "float32", GRANITE, list(GRANITE)),
    "smollm3": ("HuggingFaceTB/SmolLM3-3B", "bfloat16", SMOLLM3, ["short"]),
}


def answer(model, tokenizer, prompt):
    """The greedy text, and the logprobs of the three likeliest tokens in each place."""
    generated = model.generate(
        torch.tensor([prompt]),
        max_new_tokens=32,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    ids = generated.sequences[0, len(prompt) :].tolist()
    top = torch.cat(generated.logits).float().log_softmax(-1).topk(3).values
    return {
        "answer": tokenizer.decode(ids, skip_special_tokens=True),
        "answer_ids": ids,
        "top": [[round(value, 5) for value in row] for row in top.tolist()],
    }


@torch.no_grad()
def chats_of(name):
    repository, dtype, requests, answered = MODELS[name]
    model = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype=dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    reference = {"made_with": f"transformers {transformers.__version__}", "model": repository}
    chats = {}
    for key, request in requests.items():
        prompt = tokenizer.apply_chat_template(
            request["messages"],
            tools=request.get("tools"),
            chat_template=with_fixed_date(tokenizer.chat_template),
            add_generation_prompt=True,
            **request.get("chat_template_kwargs", {}),
        )["input_ids"]
        chats[key] = {"request": request, "prompt": prompt}
        if key in answered:
            chats[key] |= answer(model, tokenizer, prompt)
    return reference | {"chats": chats}


def as_transformers_takes(messages, *, is_harmony):
    """Arguments are mappings. Harmony's template needs a message for each call, before its result,
    and has reasoning under another key."""
    taken = []
    for message in json.loads(json.dumps(messages)):
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        if is_harmony and "reasoning_content" in message:
            message["thinking"] = message.pop("reasoning_content")
        taken.append(message)
    if not is_harmony:
        return taken
    *before, asked, first, second = taken
    one, other = ({"role": "assistant", "tool_calls": [call]} for call in asked["tool_calls"])
    return [*before, asked | one, first, other, second]


def own_syntax_prompts(templates):
    """For each family's template, the ids of a chat up to its last question, and of all of it."""
    prompts = {}
    for name, template in templates.items():
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=own_syntax.tokenizer(name), bos_token="<s>"
        )
        messages = as_transformers_takes(own_syntax.HISTORY, is_harmony=name == "harmony")
        prompts[name] = [
            tokenizer.apply_chat_template(
                chat,
                tools=own_syntax.TOOLS,
                chat_template=template,
                add_generation_prompt=True,
                enable_thinking=True,
                reasoning_effort="high",
            )["input_ids"]
            for chat in (messages[:4], messages)
        ]
    return {"made_with": f"transformers {transformers.__version__}", "prompts": prompts}


if __name__ == "__main__":
    name = sys.argv[1]
    templates = {key: family.template for key, family in own_syntax.FAMILIES.items()}
    reference = own_syntax_prompts(templates) if name == "own_syntax" else chats_of(name)
    (Path(__file__).with_name("chats") / f"{name}.json").write_text(json.dumps(reference) + "\n")
