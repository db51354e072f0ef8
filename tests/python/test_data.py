"""Data files as people really save them, read without a tokenizer."""

import csv
import gzip
import io
import json
import os
import tracemalloc

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from overspill import ConfigError
from overspill.finetune import json_records, text_file
from overspill.finetune.data_file import read_examples, survey
from overspill.finetune.examples import Chat, Message, Pair, Text

RECORDS = [{"text": "Café ☕\nau lait"}, {"prompt": "1 + 1 =", "completion": " 2"}]
EXAMPLES = [Text("Café ☕\nau lait"), Pair("1 + 1 =", " 2")]
FIRST, SECOND = (json.dumps(record, ensure_ascii=False) for record in RECORDS)
USER = {"role": "user", "content": "Hi"}
ASSISTANT = {"role": "assistant", "content": "Hello"}
CHAT = Chat((Message("user", "Hi"), Message("assistant", "Hello", trained=True)))


@pytest.fixture
def write(tmp_path):
    def write(content, name="data.jsonl"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def examples(path):
    return [example for _, example in read_examples(path)]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_encodings_and_line_endings(write, encoding, newline):
    assert examples(write(f"{FIRST}{newline}{SECOND}{newline}".encode(encoding))) == EXAMPLES
    text = f"Café{newline}{newline}au lait".encode(encoding)
    assert examples(write(text, "a.txt")) == [Text("Café\n\nau lait")]


@pytest.mark.parametrize("name", ["data.jsonl", "DATA.JSON", "data.jsonl.txt", "data"])
@pytest.mark.parametrize(
    "content",
    [
        f"\n  {FIRST} \n\n \t\n{SECOND}",
        f"{FIRST},\n{SECOND},\n",
        f"\ufeff{FIRST}\n\ufeff{SECOND}\n",
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    ],
    ids=["blank-lines", "commas", "joined", "array", "indented-array", "indented-objects"],
)
def test_layouts(write, name, content):
    assert examples(write(content, name)) == EXAMPLES


@pytest.mark.parametrize("text", ["[1] A footnote.", "{name} was here", '"Quoted," she said'])
def test_prose_is_not_taken_for_json(write, text):
    assert examples(write(text, "notes.md")) == [Text(text)]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"messages": [USER, ASSISTANT], "text": "Hi Hello", "id": 1}, CHAT),
        ({"Messages": [{"ROLE": "User", "Content": "Hi"}, ASSISTANT]}, CHAT),
        (
            {
                "conversations": [
                    {"from": "human", "value": "Hi"},
                    {"from": "gpt", "value": "Hello"},
                ]
            },
            CHAT,
        ),
        ({"messages": [{**USER, "content": [{"type": "text", "text": "Hi"}]}, ASSISTANT]}, CHAT),
        ({"instruction": "Hi", "input": "", "output": "Hello"}, CHAT),
        (
            {"system": "Be brief", "instruction": "Greet", "input": "Ann", "output": "Hello"},
            Chat(
                (Message("system", "Be brief"), Message("user", "Greet\n\nAnn"), CHAT.messages[1])
            ),
        ),
        (
            {"prompt": [USER, ASSISTANT, USER], "completion": [ASSISTANT]},
            Chat((Message("user", "Hi"), Message("assistant", "Hello"), *CHAT.messages)),
        ),
        (
            {"messages": [USER, {**ASSISTANT, "weight": 0}, USER, ASSISTANT]},
            Chat((Message("user", "Hi"), Message("assistant", "Hello"), *CHAT.messages)),
        ),
        ({"Prompt": "a", "response": "b"}, Pair("a", "b")),
        ({"text": "a", "messages": None, "prompt": None}, Text("a")),
        ({"text": "a story", "prompt": "what it was made from"}, Text("a story")),
    ],
)
def test_spellings_of_a_record(write, record, expected):
    assert examples(write(json.dumps(record))) == [expected]


def test_blank_records_are_skipped_and_counted(write):
    path = write(f'{{"text": " "}}\n{FIRST}\n{{"prompt": "a", "completion": ""}}\n')
    assert examples(path) == EXAMPLES[:1]
    assert (survey(path).kinds, survey(path).blank) == ({Text: 1}, 2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "cut', "not valid JSON"),
        ('{"text": "a"', "not valid JSON"),
        ("{'text': 'a'}", "not valid JSON"),
        ("just words", "not valid JSON"),
        ('"a string"', "a record is a string"),
        ('{"body": "a"}', 'only "body". Give it "text"'),
        ('{"text": null}', r'"text" \(null\)'),
        ('{"text": 5}', '"text" is a number'),
        pytest.param('{"text": %s}' % ("9" * 5000), '"text" is a number', id="long-number"),
        ('{"text": "a", "Text": "b"}', "both"),
        ('{"text": "\\ud83d"}', "half of a character"),
        ('{"prompt": "a"}', 'Give it "completion"'),
        ('{"messages": "a"}', "Make it a list"),
        ('{"messages": []}', 'no "assistant" reply'),
        (json.dumps({"messages": [USER]}), 'no "assistant" reply'),
        (json.dumps({"messages": [{"role": "user"}, ASSISTANT]}), 'Give it "content"'),
        (json.dumps({"messages": [USER, {**USER, "role": "asistant"}]}), "'asistant' is not a"),
        (json.dumps({"messages": [USER, {**ASSISTANT, "tool_calls": [{}]}]}), "tool_calls"),
        pytest.param('{"text": ' + "[" * 200_000, "nests too deeply", id="deep"),
        pytest.param('{"text": "%s"}' % ("a" * 2**24), "longer than", id="long"),
        ("\0\0", "not UTF-8"),
    ],
)
def test_a_malformed_record_is_named_by_file_and_line(write, line, message):
    with pytest.raises(ConfigError, match=f"data.jsonl, line 3: .*{message}"):
        survey(write(f"{FIRST}\r\n\r\n{line}\r\n{SECOND}\r\n"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "", "is empty"),
        ("a.txt", "\ufeff \r\n", "is empty"),
        ("a.json", "[]", "is empty"),
        ("a.jsonl", '{"text": ""}', "only records with a blank"),
        ("a.json", f"[{FIRST},\n{SECOND}", "never closed"),
        ("a.json", f"[{FIRST}, {SECOND}, {{}}]", "line 1, record 3: the record has no keys"),
        ("a.csv", "prompt,completion\n", "is empty"),
        ("a.csv", "prompt,completion\na,b\n\nc,d,e\n", "line 4: the row has 3 cells"),
        ("a.csv", 'prompt,completion\n"a\nb",c\nd\n', "line 4: the row has 1 cells"),
        ("a.csv", 'prompt,completion\na,"b\nc,d\n', "line 2: the row is not valid CSV"),
        ("a.csv", "text,text\na,b\n", "same name"),
        ("a.csv", "My data\nprompt,completion\n", "The first must name the columns"),
        ("a.jsonl.gz", gzip.compress(b"{}", mtime=0), "Unpack it"),
        pytest.param("a.txt", b"ok\n" * 50_000 + b"caf\xe9", "line 50001: .*UTF-8", id="cp1252"),
        ("a.txt", "ab".encode("utf-16")[:-1], "not UTF-16"),
    ],
)
def test_an_unusable_file(write, name, content, message):
    with pytest.raises(ConfigError, match=f"{name}.*{message}"):
        survey(write(content, name))


@pytest.mark.parametrize(
    ("name", "opening", "delimiter", "encoding"),
    [
        ("a.CSV", "", ",", "utf-8-sig"),
        ("a.csv", "\r\n;;\r\n", ";", "utf-8"),
        ("a.csv", "sep=|\r\n", "|", "utf-8"),
        ("a.tsv", "", "\t", "utf-8"),
        ("a.txt", "", "\t", "utf-16"),
    ],
)
def test_tables_as_spreadsheets_save_them(write, name, opening, delimiter, encoding):
    pairs = [Pair('Say "a, b; c"', "a,\tb;\nc ☕"), Pair("1 + 1 =", "2"), Pair("x" * 200_000, "y")]
    rows = [(i, pair.prompt, pair.completion) for i, pair in enumerate(pairs)]
    table = io.StringIO()
    csv.writer(table, delimiter=delimiter).writerows(
        [("", "Prompt", "Completion"), *rows, [""] * 3]
    )
    path = write((opening + table.getvalue()).encode(encoding), name)
    assert examples(path) == pairs and survey(path).doubts == ()


@pytest.mark.parametrize("keys", [("question", "answer"), ("Input", "Output")])
def test_other_names_of_an_exchange(write, keys):
    assert examples(write(json.dumps(dict(zip(keys, ("Hi", "Hello"), strict=True))))) == [CHAT]


@pytest.mark.parametrize(
    ("name", "content", "doubt"),
    [
        ("a.jsonl", '{"id": 1, "text": "Q", "summary": "A", "tags": []}', ": 'summary'. If"),
        ("a.jsonl", '{"instruction": "Q", "output": "A", "history": [["a", "b"]]}', "'history'"),
        ("a.txt", "{'text': 'Q'}", "read as plain text"),
        ("a.txt", '# mine\n{"text": "Q"}', "read as plain text"),
        ("a.txt", '"{""text"": ""Q""}"', "read as plain text"),
    ],
)
def test_what_may_be_misread_is_told(write, name, content, doubt):
    (told,) = survey(write(content, name)).doubts
    assert doubt in told


def test_what_is_not_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, message in [("gone", "No such file"), (".", "not a file"), ("pipe", "not a file")]:
        with pytest.raises(ConfigError, match=message):
            survey(tmp_path / name)


@settings(deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    texts=st.lists(st.text().filter(str.strip), min_size=1, max_size=4),
    block=st.integers(1, 40),
    indent=st.sampled_from([None, 1]),
)
def test_records_may_break_anywhere_between_blocks(write, monkeypatch, texts, block, indent):
    monkeypatch.setattr(text_file, "BLOCK_CHARACTERS", block)
    records = [{"text": text, "more": [False, None, -1.5e-30, -float("inf")]} for text in texts]
    path = write(json.dumps(records, indent=indent))
    assert [record for _, record in json_records.read_records(path)] == records


def test_long_text_comes_in_pieces_that_end_between_words(write):
    text = "Several words,  \n\n and more. " * 10_000
    *pieces, final = examples(write(text, "book.txt"))
    assert "".join(piece.text for piece in [*pieces, final]) == text
    assert len(pieces) > 2 and final.last and not any(piece.last for piece in pieces)
    assert all(piece.text.endswith(("Several", "words,", "and", "more.")) for piece in pieces)


@pytest.mark.parametrize("layout", ["text", "lines", "array"])
def test_memory_does_not_grow_with_the_file(write, layout):
    records = [json.dumps({"text": "word " * 2000})] * 2000
    content = {
        "text": "x" * 20_000_000,
        "lines": "\n".join(records),
        "array": f"[{','.join(records)}]",
    }
    path = write(content[layout], "data")
    tracemalloc.start()
    try:
        survey(path)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2_000_000
