"""Reads the examples of a data file, in constant memory and without a tokenizer."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from overspill import ConfigError
from overspill.finetune.examples import Example, Text, parse_example
from overspill.finetune.json_records import read_records
from overspill.finetune.text_file import read_blocks

_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson", ".jsonlines"}
_TABLE_SUFFIXES = {".csv", ".tsv"}
_JSON_OPENING = re.compile(r'\s*(\[\s*)?\{\s*"')
# Before the last run of white space, where tokenizers split the text anyway.
_LAST_WORD_END = re.compile(r".*\S(?=\s)", re.DOTALL)


@dataclass(frozen=True)
class Survey:
    """How many examples of each kind a file has, and how many blank records besides."""

    kinds: Counter[type]
    blank: int


def survey(path: Path) -> Survey:
    """Reads the whole file, so that a fault on its last line is found before any long work."""
    kinds: Counter[type] = Counter(type(example) for _, example in _read(path))
    blank = kinds.pop(type(None), 0)
    if not kinds:
        problem = "has only records with a blank text or answer" if blank else "is empty"
        raise ConfigError(f"{path} {problem}. Give --data a file with text or JSONL records in it.")
    return Survey(kinds, blank)


def read_examples(path: Path) -> Iterator[tuple[str, Example]]:
    """Yields each example with its place, for messages. Raises ConfigError."""
    return ((place, example) for place, example in _read(path) if example is not None)


def _read(path: Path) -> Iterator[tuple[str, Example | None]]:
    if not _holds_json(path):
        yield from ((str(path), piece) for piece in _text_pieces(path))
        return
    for place, record in read_records(path):
        try:
            example = parse_example(record)
        except ConfigError as error:
            raise ConfigError(f"{place}: {error}") from None
        yield place, example


def _holds_json(path: Path) -> bool:
    with closing(read_blocks(path)) as blocks:
        head = next(blocks, "")
    suffix = path.suffix.lower()
    if suffix in _TABLE_SUFFIXES:
        raise ConfigError(
            f"{path} is a table. Convert it to JSONL, or rename it to .txt to train on it as it is."
        )
    # The contents count too, because editors add ".txt" to a name unasked.
    return suffix in _JSON_SUFFIXES or _JSON_OPENING.match(head) is not None


def _text_pieces(path: Path) -> Iterator[Text]:
    pending = ""
    blank = True
    for block in read_blocks(path):
        if pending:
            word_end = _LAST_WORD_END.match(block)
            cut = word_end.end() if word_end else 0
            if not blank:
                yield Text(pending + block[:cut], last=False)
                block = block[cut:]
        pending = block
        blank = blank and block.isspace()
    if not blank:
        yield Text(pending)
