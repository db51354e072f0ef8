"""Streams the records of a JSONL file, a JSON array, or indented objects one after another."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from overspill import ConfigError
from overspill.finetune.text_file import read_blocks

MAX_RECORD_CHARACTERS = 1 << 24

# A byte order mark lands between records when files are joined with `cat`.
_SEPARATORS = re.compile(r"[\s,\ufeff]*")
# No number is used as a whole number, and int() refuses very long ones.
_DECODER = json.JSONDecoder(parse_int=float)


def read_records(path: Path) -> Iterator[tuple[str, object]]:
    """Yields each record with its place, for messages. Raises ConfigError for malformed JSON."""
    cursor = _Cursor(path)
    while first := cursor.peek():
        if first == "[":
            yield from _array_records(cursor)
        else:
            yield cursor.place(), cursor.decode(cursor.place())


def _array_records(cursor: "_Cursor") -> Iterator[tuple[str, object]]:
    opening = cursor.place()
    cursor.advance(1)
    count = 0
    while (first := cursor.peek()) != "]":
        if not first:
            raise ConfigError(f'{opening}: the "[" is never closed. Was the file cut short?')
        count += 1
        # A whole array is often one line.
        place = f"{cursor.place()}, record {count}"
        yield place, cursor.decode(place)
    cursor.advance(1)


def check_length(place: str, characters: int) -> None:
    if characters > MAX_RECORD_CHARACTERS:
        raise ConfigError(
            f"{place}: the record is longer than {MAX_RECORD_CHARACTERS:,} characters. Split it, "
            "or give the text as a plain text file."
        )


class _Cursor:
    """A position in the file, with only as much text ahead of it as one record needs."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._blocks = read_blocks(path)
        self._text = ""
        self._position = 0
        self._line = 1

    def place(self) -> str:
        return f"{self._path}, line {self._line}"

    def advance(self, count: int) -> None:
        self._line += self._text.count("\n", self._position, self._position + count)
        self._position += count

    def peek(self) -> str:
        """Skips separators. Returns the next character, or "" at the end of the file."""
        while True:
            separators = _SEPARATORS.match(self._text, self._position)
            assert separators is not None
            self.advance(len(separators[0]))
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def decode(self, place: str) -> object:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
            except RecursionError:
                raise ConfigError(f"{place}: the record nests too deeply. Flatten it.") from None
            except json.JSONDecodeError as error:
                if not self._may_be_unfinished(error):
                    raise self._malformed(place, error) from None
                check_length(place, len(self._text) - self._position)
                if not self._read_more():
                    raise self._malformed(place, error) from None
            else:
                check_length(place, end - self._position)
                self.advance(end - self._position)
                return value

    def _may_be_unfinished(self, error: json.JSONDecodeError) -> bool:
        # The decoder blames the start of a string, escape or literal that the text cuts off.
        return error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16

    def _read_more(self) -> bool:
        """Doubles the text ahead, so that retrying a long record takes linear time in all."""
        pieces = [self._text[self._position :]]
        size = len(pieces[0])
        wanted = min(2 * size, MAX_RECORD_CHARACTERS)
        for block in self._blocks:
            pieces.append(block)
            size += len(block)
            if size >= wanted:
                break
        if len(pieces) == 1:
            return False
        self._text, self._position = "".join(pieces), 0
        return True

    def _malformed(self, place: str, error: json.JSONDecodeError) -> ConfigError:
        line = self._line + self._text.count("\n", self._position, error.pos)
        later = f" on line {line}" if line != self._line else ""
        excerpt = self._text[max(self._position, error.pos - 20) : error.pos + 20]
        return ConfigError(
            f"{place}: the record is not valid JSON ({error.msg.removesuffix(' at')}{later}, near "
            f'{excerpt!r}). Mend or remove it. A record looks like {{"text": "One\\nTwo"}}.'
        )
