"""Reads a data file as text, a block at a time, in whichever Unicode encoding it was saved."""

import codecs
import io
import stat
from collections.abc import Generator, Iterator
from pathlib import Path

from overspill import ConfigError

BLOCK_CHARACTERS = 1 << 16

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_SIGNATURES = {
    b"\x1f\x8b": "is compressed with gzip. Unpack it first",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd. Unpack it first",
    b"PK\x03\x04": "is a zip archive or an office document. Unpack it, or save it as plain text",
    b"PAR1\x15": "is a Parquet file. Convert it to JSONL",
    b"%PDF-": "is a PDF. Save its text as a plain text file",
    b"{\\rtf": "is rich text. Save it as plain text",
    b"version https://git-lfs": "is a Git LFS pointer. Run `git lfs pull` to get the data",
}

# Undecodable bytes become NUL, which no text holds, so that one search finds the line of either.
codecs.register_error("overspill.nul", lambda error: ("\0", error.end))


def read_blocks(path: Path) -> Generator[str, None, None]:
    """Yields the text with every line ending as "\\n". Raises ConfigError if it is not text."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise ConfigError(f"{path} is not a file. Put the data in one file, and name that.")
        with path.open("rb") as file:
            encoding = _encoding(path, file.peek(1024)[:1024])
            with io.TextIOWrapper(file, encoding, errors="overspill.nul") as text:
                yield from _checked_blocks(path, text)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check --data.") from error


def _encoding(path: Path, head: bytes) -> str:
    for signature, problem in _SIGNATURES.items():
        if head.startswith(signature):
            raise ConfigError(f"{path} {problem}.")
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    # UTF-16 with no mark: every other byte of Latin text is zero.
    even_zeros, odd_zeros = head[0::2].count(0), head[1::2].count(0)
    if min(even_zeros, odd_zeros) == 0 and max(even_zeros, odd_zeros) > len(head) / 4:
        return "utf-16-be" if even_zeros else "utf-16-le"
    return "utf-8-sig"


def _checked_blocks(path: Path, text: io.TextIOWrapper) -> Iterator[str]:
    line = 1
    while block := text.read(BLOCK_CHARACTERS):
        line += block.partition("\0")[0].count("\n")
        if "\0" in block:
            encoding = text.encoding.removesuffix("-sig").upper()
            raise ConfigError(
                f"{path}, line {line}: this is not {encoding} text, or has a zero byte. Save the "
                "file as UTF-8; for one from Windows, `iconv -f cp1252 -t utf-8` does it."
            )
        yield block
