"""Streams the rows of a CSV or TSV file, as records under the names in its first row."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from overspill import ConfigError
from overspill.finetune.json_records import MAX_RECORD_CHARACTERS, check_length
from overspill.finetune.text_file import read_blocks

_EXCELS_HINT = re.compile(r"sep=([,;\t|])\n", re.IGNORECASE)


def read_rows(path: Path) -> Iterator[tuple[str, object]]:
    """Yields each row with its place, for messages. Raises ConfigError for a malformed one."""
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    lines, skipped = _lines(path), 0
    first = next(lines, "")
    hint = _EXCELS_HINT.fullmatch(first)
    while first and (_EXCELS_HINT.fullmatch(first) or not first.strip(" \t,;\n")):
        first, skipped = next(lines, ""), skipped + 1
    delimiter = hint[1] if hint else max(",;\t", key=first.count)
    reader = csv.reader(itertools.chain([first], lines), delimiter=delimiter, strict=True)
    names: list[str] | None = None
    while True:
        place = f"{path}, line {skipped + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise ConfigError(
                f"{place}: the row is not valid CSV ({error}). Put a cell that has quotes in "
                "quotes, and double those within it."
            ) from None
        if cells is None:
            return
        if names is None:
            names = _checked_names(place, cells)
        elif any(map(str.strip, cells)):
            yield place, _record(place, names, cells, delimiter)


def _checked_names(place: str, cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    if len({*filter(None, names)}) < sum(map(bool, names)):
        raise ConfigError(f"{place}: two columns have the same name. Rename one.")
    return names


def _record(place: str, names: list[str], cells: list[str], delimiter: str) -> dict[str, str]:
    if len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
        raise ConfigError(
            f"{place}: the row has {len(cells)} cells, and the first row {len(names)}. The first "
            f"must name the columns, and a cell with {delimiter!r} or a line break needs quotes."
        )
    return dict(zip(names, cells, strict=False))


def _lines(path: Path) -> Iterator[str]:
    pieces: list[str] = []
    for block in read_blocks(path):
        *ends, rest = block.split("\n")
        for end in ends:
            yield "".join([*pieces, end, "\n"])
            pieces = []
        pieces.append(rest)
        check_length(str(path), sum(map(len, pieces)))
    if any(pieces):
        yield "".join(pieces)
