from slipstream_bench.scaling import measure, mixed_lengths


def test_every_request_of_mixed_lengths_is_answered_by_real_replica_processes():
    result = measure(replicas=3, step_seconds=0.001, clients=4, prompts=10, seed=1)
    prompts, answers = zip(*mixed_lengths(10, 3, seed=1), strict=True)
    assert len(set(answers)) > 5 and result.chips == result.server["replicas"] == 3
    assert (result.total_input_tokens, result.total_output_tokens) == (sum(prompts), sum(answers))
