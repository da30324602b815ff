"""The router's guess at each replica's prefix cache, for a model with LongRoPE."""

from slipstream_server.orchestrator.messages import Update
from slipstream_server.routing.balancer import Balancer
from tests.support.driver import request
from tests.support.fake_executor import limits


def test_a_long_prompt_counts_only_on_pages_that_were_computed_with_the_long_factors():
    def work_of_the_next_turn(answer):
        router = Balancer(2, limits(long_rope_above=20), queue=1, prefix_caching=True)
        router.place([first := request([1] * 17, answer)])
        router.record([Update(first.id, (1,) * answer, (), "length", None)])
        router.place([request([1] * 30, 0)])
        return sum(router.outstanding_work())

    assert work_of_the_next_turn(4) == 30  # Its last token was drawn from 20.
    assert work_of_the_next_turn(5) == 30 - 20
