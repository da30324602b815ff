import json

import pytest

from slipstream_bench.load.datasets import Dialogue, Exchange, read_dataset
from slipstream_bench.load.prompts import make_prompts
from slipstream_engine.errors import SetupError
from tests.bench.support import workload

PAIRS = [("Why, then; is the sky blue?", "It scatters."), ('Say "é"\ntwice', "é é")]
SHARE_GPT = [
    {"conversations": [{"from": "human", "value": a}, {"from": "gpt", "value": b}]}
    for a, b in PAIRS
]
CSV = 'prompt{0}answer\n"Why, then; is the sky blue?"{0}It scatters.\n\n"Say ""é""\ntwice"{0}é é\n'
FILES = {
    "share.json": json.dumps(SHARE_GPT, indent=2),
    "share.jsonl": "\n\n".join(map(json.dumps, SHARE_GPT)),
    "plain.jsonl": "".join(json.dumps({"Prompt": a, "response": b}) + "\n" for a, b in PAIRS),
    "commas.csv": CSV.format(","),
    "semicolons.csv": CSV.format(";").replace("prompt", "PROMPT"),
    "tabs.tsv": CSV.format("\t"),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("encoding", "ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_files_as_people_save_them(tmp_path, name, encoding, ending):
    (tmp_path / name).write_text(f"\n{FILES[name]}\n\n", encoding, newline=ending)
    assert read_dataset(tmp_path / name) == [Dialogue("", (Exchange(*x),)) for x in PAIRS]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b'{"prompt": "a"}\n\n{"prompt": "b"\n', "line 3: this is not JSON"),
        ("a.jsonl", b'\n{"title": "a"}\n{"title": "b"}', "line 2: the record has none of prompt"),
        ("a.json", b'[\n{"prompt": "a"},\n{"prompt": 3}]', "line 3: prompt must be a string"),
        ("a.json", b'[\n{"prompt": "a"},\n', "line 3: the file ends before"),
        ("a.json", b'[{"prompt": "a"}]\n{}', "line 2: .* more follows the array"),
        ("a.json", b'[{"messages": [{"role": "cat"}]}]', "line 1: message 1 is from 'cat'"),
        ("a.csv", b"title,n\na,1", "line 1: the header needs a column"),
        ("a.csv", b'prompt,max_tokens\n"a\nb",1\nc,-4', "line 4: max_tokens must be a whole"),
        ("a.csv", b"prompt,answer\na,b,c", "line 2: 3 fields"),
        ("a.csv", b'prompt,answer\na,b\n"c,d\n', "line 3: a quote"),
        ("a.csv", b"prompt\ncaf\xe9", "line 2: this is not UTF-8"),
        ("a.json", b"[]", "holds no prompts"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SetupError, match=f"{name},? {cause}"):
        read_dataset(tmp_path / name)


def test_a_short_file_is_used_again_without_sharing_a_start(tmp_path):
    (tmp_path / "a.csv").write_text(f"prompt,output_len\nhello,7\n{'long ' * 2000},3\n")
    chats = make_prompts(
        workload(dataset=str(tmp_path / "a.csv"), num_prompts=3), None, room=1024
    ).chats
    turns = [chat.turns[0] for chat in chats]
    assert {(x.content.split("\n")[1], x.output_len) for x in turns} == {("hello", 7)}
    assert len({x.content.split("\n")[0] for x in turns}) == 3


@pytest.mark.parametrize(
    ("name", "content", "exchange"),
    [
        ("a.csv", "Question\n\nprompt;output_len\nhello;5", ("hello", 5)),
        ("a.tsv", 'prompt\tanswer\n"Hello" he said\tb', ('"Hello" he said', "b")),
        ("a.jsonl", '{"instruction": "a", "context": "b"}', ("a\nb", None)),
        (
            "a.jsonl",
            '{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", '
            '"content": null, "tool_calls": []}, {"role": "tool"}], "max_tokens": 9}',
            ("a", 9),
        ),
    ],
)
def test_other_usual_forms(tmp_path, name, content, exchange):
    (tmp_path / name).write_text(content)
    assert [x[:2] for x in read_dataset(tmp_path / name)] == [("", (exchange,))]
