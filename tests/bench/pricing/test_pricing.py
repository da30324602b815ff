"""The rules for a price, on programs written by hand in the compiler's notation.

They check the arithmetic. They cannot show that a real program is read rightly.
"""

import random

import pytest

from slipstream_bench.pricing.program import ProgramCosts
from slipstream_bench.pricing.rules import Rules
from slipstream_bench.pricing.sampler import expected_turns
from slipstream_engine.errors import SetupError
from slipstream_engine.planning.hardware import CHIPS

X, WEIGHTS = "bf16[16,4096]{1,0:T(8,128)(2,1)}", "s8[4096,4096]{1,0:T(8,128)(4,1)}"
X_BYTES, WEIGHT_BYTES, BANDWIDTH = 16 * 4096 * 2, 4096 * 4096, 819e9
PROGRAM = f"""
%matmul (a: bf16[16,4096], b: s8[4096,4096]) -> bf16[16,4096] {{
  %a = {X} parameter(0)
  %b = {WEIGHTS} parameter(1)
  ROOT %c = {X} convolution(%a, %b), dim_labels=bf_io->bf
}}

%again (p: bf16[16,4096]) -> pred[] {{
  ROOT %yes = pred[] constant(true)
}}

%turn (p: bf16[16,4096]) -> bf16[16,4096] {{
  %p = {X} parameter(0)
  ROOT %q = {X} negate(%p), backend_config={{"estimated_cycles":"1500"}}
}}

ENTRY %main (x: bf16[16,4096], w: s8[4096,4096]) -> bf16[16,4096] {{
  %x = {X} parameter(0)
  %w = {WEIGHTS} parameter(1)
  LINES
}}
"""
MATMUL = f"%y = {X} fusion(%x, %w), kind=kOutput, calls=%matmul"


def seconds(*lines, efficiency=1.0):
    text = PROGRAM.replace("LINES", "\n  ".join(lines))
    costs = ProgramCosts(text, Rules.for_chips(CHIPS["v5e"], 8), samples=False).costs
    return {part: cost.seconds(efficiency) for (_, part), cost in costs.items()}


def estimated(line, cycles):
    return f'{line}, backend_config={{"estimated_cycles":"{cycles}"}}'


def test_an_estimate_counts_only_above_the_roofline_and_is_never_halved():
    roofline = (2 * X_BYTES + WEIGHT_BYTES) / BANDWIDTH
    assert seconds(estimated(MATMUL, 15)) == {"matmuls": pytest.approx(roofline)}
    assert seconds(estimated(MATMUL, 150_000), efficiency=0.5) == {"matmuls": pytest.approx(1e-4)}


def test_without_an_estimate_bytes_move_at_the_assumed_share():
    moving = (2 * X_BYTES + WEIGHT_BYTES) / BANDWIDTH
    assert seconds(MATMUL) == {"matmuls": pytest.approx(moving / 0.6)}
    assert seconds(MATMUL, efficiency=0.5) == {"matmuls": pytest.approx(moving / 0.3)}


def test_padding_to_a_tile_is_paid_for():
    tall = "f32[65536,1]{1,0:T(8,128)}"
    assert seconds(f"%y = {tall} iota()") == {
        "other": pytest.approx(65536 * 128 * 4 / BANDWIDTH / 0.6)
    }


def test_a_prefetched_weight_is_paid_for_once():
    near = WEIGHTS.replace("}", "S(1)}")
    found = seconds(
        f"%start = ({near}, {WEIGHTS}, u32[]) copy-start(%w)",
        f"%near = {near} copy-done(%start)",
        estimated(MATMUL.replace("%w", "%near"), 15),
    )
    assert found == pytest.approx(
        {"prefetches": WEIGHT_BYTES / BANDWIDTH / 0.6, "matmuls": 2 * 16 * 4096**2 / 197e12}
    )


def test_an_all_reduce():
    found = seconds(f"%y = {X} all-reduce(%x), to_apply=%turn")
    assert found == {"all-reduces": pytest.approx(10e-6 + 2 * 7 / 8 * X_BYTES / 90e9)}


def test_a_loop_costs_its_body_for_each_trip():
    loop = f"%y = {X} while(%x), condition=%again, body=%turn"
    found = seconds(f'{loop}, backend_config={{"known_trip_count":{{"n":"5"}}}}')
    assert found == {"other": pytest.approx(5e-6)}
    with pytest.raises(SetupError, match="no price is known for while"):
        seconds(loop)


@pytest.mark.parametrize("opcode", ["sort", "scatter", "all-gather"])
def test_what_has_no_price_is_refused_and_never_free(opcode):
    with pytest.raises(SetupError, match=f"no price is known for {opcode}"):
        seconds(f"%y = {X} {opcode}(%x)")


@pytest.mark.parametrize("rows", [1, 64])
def test_the_turns_of_top_p_are_those_of_a_simulated_sampler(rows):
    rng = random.Random(0)

    def turns():
        above, count = rng.random(), 2
        while above > 0.9:
            above, count = above * rng.random(), count + 1
        return count

    mean = sum(max(turns() for _ in range(rows)) for _ in range(2000)) / 2000
    assert expected_turns(frozenset({(0.9, rows)})) == pytest.approx(mean, rel=0.02)
