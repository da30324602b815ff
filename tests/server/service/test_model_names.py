"""A model with several names."""

import json


def test_every_name_is_answered_and_listed_and_replies_have_the_first(start):
    server = start(served_model_name=("a", "b c", "a"))
    assert [model.id for model in server.openai.models.list()] == ["a", "b c"]
    assert json.loads(server.fetch("/v1/models/b%20c")[1])["id"] == "b c"
    chat = [{"role": "user", "content": "Hi"}]
    for path, body in [
        ("/v1/completions", {"prompt": "Hi"}),
        ("/v1/chat/completions", {"messages": chat}),
        ("/v1/responses", {"input": "Hi"}),
    ]:
        assert server.post(path, model="b c", max_tokens=1, **body)[1]["model"] == "a"
        assert server.post(path, model="org/tiny", **body)[0] == 404
    metrics = server.fetch("/metrics")[1]
    assert 'model_name="a"' in metrics and "b c" not in metrics
