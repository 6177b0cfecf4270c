"""Reading a file of text, for calibration or for scoring."""

import json
import os
import tracemalloc

import pytest
import torch

from tests.tools.test_eval import WORDS, tokenizer_of

Text = pytest.importorskip("mxfp4._integrations.transformers.texts").Text

CHAT = [{"role": "w5", "content": "w6 w7"}]
CONTAINERS = {
    "lines": lambda records: "\n".join(map(json.dumps, records)),
    "array": json.dumps,
    "indented array": lambda records: json.dumps(records, indent=2),
    "indented records": lambda records: "\n".join(json.dumps(r, indent=2) for r in records),
}
EXCHANGE = [{"role": "user", "content": "w2 w3"}, {"role": "assistant", "content": "w4"}]
PARTS = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in EXCHANGE]
SHARE_GPT = [{"from": "human", "value": "w2 w3"}, {"from": "gpt", "value": "w4"}]
ALPACA = {"instruction": "w2", "input": "w3", "output": "w4"}
WITH_ROLES = [*WORDS[:10], "user", "assistant", "system"]


@pytest.fixture
def read(tmp_path):
    def windows(content, name="text.txt", count=9, length=99, tokenizer=None, **options):
        file = tmp_path / name
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Text(file).windows(tokenizer or tokenizer_of(), count, length, **options).tolist()

    return windows


@pytest.mark.parametrize("name", ["text.jsonl", "text.txt"])
@pytest.mark.parametrize(("start", "end"), [("", "\n"), ("\ufeff", "\r\n"), ("\n", "\n\n")])
def test_json_lines_of_texts_and_chats(read, name, start, end):
    records = {"text": "w2\u2028w3", "id": 1}, "w4", {"messages": CHAT}, {"text": ""}, CHAT
    lines = "".join(json.dumps(record, ensure_ascii=False) + end for record in records)
    assert read(start + lines, name) == [[2, 3, 62, 4, 62, 5, 6, 7, 5, 6, 7]]


def test_windows_are_the_first_or_spread_and_start_as_the_model_expects(read):
    text = " ".join(WORDS[2:15])
    assert read(text, count=2, length=3) == [[2, 3, 4], [5, 6, 7]]
    assert read(text, count=2, length=3, spread=True) == [[2, 3, 4], [8, 9, 10]]
    marking = tokenizer_of(marks_start=True)
    assert read(text, count=2, length=3, tokenizer=marking) == [[63, 2, 3], [63, 4, 5]]


def test_a_long_file_is_sampled_from_end_to_end(read):
    text = "w2  " * 5000 + "w3  " * 5000
    assert read(text, count=4, length=2) == [[2, 2]] * 4
    rows = read(text, count=4, length=2, spread=True)
    assert (rows[0], rows[-1]) == ([2, 2], [3, 3])


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (" \n", "a.txt", "holds no text"),
        ("w2", "a.txt", "fewer than two tokens"),
        ("caf\xe9".encode("latin-1"), "a.txt", "not UTF-8"),
        ("w2 w3".encode("utf-16-le"), "a.txt", "NUL characters"),
        ('{"text": "w2"}\n{"text": ', "a.txt", "line 2 is not JSON"),
        ('[\n{"text": "w2"},\n{"text":\nw3}]', "a.json", "line 4 is not JSON"),
        ('[{"text": "w2"},\n', "a.json", "array never ends"),
        ('[{"text": "w2"}]\n["w3"]', "a.json", "line 2 follows the end"),
        ('["w2",\n7]', "a.json", "line 2 is not JSON"),
        ('{"data": [{"text": "w2"}]}', "a.json", "line 1 must be a string"),
        ('{"messages": "w2 w3"}', "a.jsonl", "line 1 must be a string"),
        ("[" * 100_000 + "]" * 100_000, "a.jsonl", "nested too deeply"),
        ('{"text": "w2"}\n\n{"prompt": "w3"}', "a.jsonl", "line 3 must be a string"),
        ('{"messages": [{"role": "w5"}]}', "a.jsonl", "line 1 must be a string"),
        ('{"text": "w2 \\ud800"}', "a.jsonl", "not valid Unicode"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_file_is_named_with_the_cause(read, content, name, message):
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        read(content, name)


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("name", ["a.json", "a.txt"])
def test_every_form_of_a_chat_gives_the_same_tokens(read, container, name):
    records = [
        {"id": 'a "]}\\', "conversations": SHARE_GPT},
        {"conversations": []},
        {"text": None},
        {"messages": json.dumps(EXCHANGE)},
        {"messages": PARTS},
        {"messages": None, "conversation": EXCHANGE},
        ALPACA,
        {"instruction": "w2 w3", "input": "", "response": "w4"},
        {"prompt": "w2 w3", "completion": "w4"},
        ALPACA | {"system": "w5"},
    ]
    exchange = [10, 2, 3, 11, 4]
    found = read(CONTAINERS[container](records), name, tokenizer=tokenizer_of(WITH_ROLES))
    assert found == [[*7 * exchange, 12, 5, *exchange]]


def test_without_a_template_instructions_are_prose_and_chats_are_refused(read):
    tokenizer = tokenizer_of()
    tokenizer.chat_template = None
    assert read(json.dumps([ALPACA]), tokenizer=tokenizer) == [[2, 3, 4, 62]]
    with pytest.raises(ValueError, match="cannot format a chat"):
        read(json.dumps({"messages": json.dumps(CHAT)}), tokenizer=tokenizer)


@pytest.mark.parametrize("container", ["lines", "array"])
@pytest.mark.parametrize(
    ("lengths", "records"),
    [((7, 7), 4096), ((31, 31), 128), ((63, 63), 2048), ((40, 360), 512), ((30_000, 30_000), 4)],
)
def test_two_sources_that_alternate_are_sampled_by_their_shares(read, container, lengths, records):
    texts = [{"text": f"w{2 + i % 2} " * lengths[i % 2]} for i in range(records)]
    rows = read(CONTAINERS[container](texts), count=64, length=32, spread=True)
    assert len(rows) == 64
    assert abs((torch.tensor(rows) == 3).float().mean() - lengths[1] / sum(lengths)) < 0.15


@pytest.mark.parametrize("spread", [False, True])
@pytest.mark.parametrize("container", ["plain", "lines", "array"])
def test_memory_follows_the_windows_and_not_the_file(tmp_path, container, spread):
    file, tokenizer, text = tmp_path / "text", tokenizer_of(), "w2 \N{GRINNING FACE} " * 500
    file.write_text(
        text * 4000 if container == "plain" else CONTAINERS[container]([{"text": text}] * 4000)
    )
    tracemalloc.start()
    try:
        assert Text(file).windows(tokenizer, 4, 16, spread=spread).shape == (4, 16)
        assert tracemalloc.get_traced_memory()[1] < file.stat().st_size / 2
    finally:
        tracemalloc.stop()


def test_a_pipe_is_read():
    source, sink = os.pipe()
    os.write(sink, b"w2 w3")
    os.close(sink)
    assert Text(f"/dev/fd/{source}").windows(tokenizer_of(), 1, 8).tolist() == [[2, 3]]
    os.close(source)
