"""The soak's judge can fail."""

import json

import pytest

from slipstream_bench.probes import soak_client
from slipstream_bench.probes.soak_client import Question


def test_only_a_near_tie_where_the_answers_part_excuses_another_answer():
    question = Question("", False, [" a", " bc", " d"], [1, 1e-4, 1])
    answers = [" a bc d", " a bx y", " x bc d", " a bc x", " a bc d e"]
    assert [question.judge(answer, 3) for answer in answers] == [
        "answered",
        "near-tie",
        *["wrong"] * 3,
    ]


@pytest.mark.parametrize("reasons", [[None], ["length", "length"], ["length", None]])
def test_a_stream_must_end_exactly_once(reasons):
    events = [json.dumps({"choices": [{"finish_reason": reason}]}) for reason in reasons]
    with pytest.raises(Exception, match="exactly once"):
        soak_client._stream_choices("".join(f"data: {x}\n\n" for x in [*events, "[DONE]"]))
