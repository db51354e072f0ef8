"""Reads the README and the pages of docs/: their blocks, commands, inline code and headings."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]

_FENCE = re.compile(r"^( *)```(\S*)\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)
_INLINE_CODE = re.compile(r"`([^`]+)`")


@dataclass(frozen=True)
class Block:
    page: str
    language: str
    text: str
    file_name: str | None  # if the sentence before it ends in "`NAME.SUFFIX`:"

    def commands(self):
        lines = re.sub(r"\s*\\\n\s*", " ", self.text).splitlines()
        return [command for line in lines if (command := re.sub(r"(^|\s)#.*", "", line).strip())]


def text(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, *languages):
    found, whole = [], text(page)
    for fence in _FENCE.finditer(whole):
        indent, language, body = fence.groups()
        named = re.search(r"`(\w+\.\w+)`:\s*\Z", whole[: fence.start()])
        body = re.sub(rf"(?m)^{indent}", "", body)
        found.append(Block(page, language, body, named and named[1]))
    return [block for block in found if not languages or block.language in languages]


def commands(page):
    return [command for block in blocks(page, "sh") for command in block.commands()]


def prose(page):
    return _FENCE.sub("", text(page))


def section(page, heading):
    return prose(page).split(f"\n## {heading}\n")[1].split("\n## ")[0]


def inline_code(markdown):
    return [" ".join(code.split()) for code in _INLINE_CODE.findall(markdown)]


def first_cells(markdown, heading):
    """The first column of each table that has this heading over it."""
    tables = re.findall(rf"(?m)^\| {heading} \|.*\n\|[-|]+\n((?:\|.*\n)+)", markdown)
    return [row.split(" | ")[0] for table in tables for row in table.splitlines()]


def links(page):
    return re.findall(r"\]\(([^)\s]+)\)", _INLINE_CODE.sub("code", prose(page)))


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}
