"""LangChain (`pip install langchain-openai==1.8.11`) against a running server's base URL."""

import sys
from typing import Literal

from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from openai import OpenAI
from pydantic import BaseModel, Field


class Weather(BaseModel):
    """Looks up the weather in a city."""

    city: str = Field(max_length=20)
    unit: Literal["celsius", "fahrenheit"]


server = {"base_url": sys.argv[1], "api_key": "none"}
model = OpenAI(**server).models.list().data[0].id
question = HumanMessage("What is the weather in Paris, in celsius?")

for responses in (False, True):
    print("/v1/responses" if responses else "/v1/chat/completions")
    chat = ChatOpenAI(
        **server, model=model, temperature=0, max_tokens=60, use_responses_api=responses
    )
    assert chat.invoke([question]).text == "".join(x.text for x in chat.stream([question]))

    for method in ("json_schema", "function_calling"):
        answer = chat.with_structured_output(Weather, method=method).invoke([question])
        assert isinstance(answer, Weather)
        print(f"  {method}: {answer!r}")

    bound = chat.bind_tools([Weather], tool_choice="required", parallel_tool_calls=False)
    asked = bound.invoke([question])
    first, *rest = bound.stream([question])
    [call], [streamed] = asked.tool_calls, sum(rest, first).tool_calls
    assert Weather(**call["args"]) == Weather(**streamed["args"])
    result = ToolMessage("Sunny, 21 degrees", tool_call_id=call["id"])
    reply = chat.bind_tools([Weather], tool_choice="none").invoke([question, asked, result])
    print(f"  {call['name']}({call['args']}), and then {reply.text!r}")

try:
    chat.invoke("word " * 200_000)
except ContextOverflowError:
    print("An overflow is recognised")
else:
    sys.exit("An overflow was accepted")
