"""The program that each rank runs. Paths are taken to be the same on every host."""

import os
import shutil
import sys
from argparse import Namespace

from overspill._native import ConfigError, Error


def rank_command(options: Namespace, is_local: bool) -> list[str]:
    """Returns the words as torchrun's templates. A script for remote hosts need not exist here."""
    script, *arguments = options.script
    if count := _finetune_words(options):
        program = installed("overspill-finetune")
        if program is None:
            raise Error(
                "overspill-finetune is neither beside this program nor on PATH. Install "
                "Overspill's Python package."
            )
        return templates([program, *options.script[count:]])
    if is_local and options.no_python and not shutil.which(script):
        raise ConfigError(
            f'"{script}" is not a program. With --no_python, name one on PATH or give its path.'
        )
    if is_local and not (options.no_python or options.module or os.path.exists(script)):
        raise ConfigError(
            f'There is no script "{script}". Check its path, or add --module or --no_python '
            "before it."
        )
    words = [] if options.no_python else [sys.executable, "-u"]
    words += ["-m"] if options.module else []
    words.append(f"./{script}" if script.startswith("-") else script)
    local_rank = [] if options.no_local_rank else ["--local_rank=${local_rank}"]
    return templates(words) + local_rank + templates(arguments)


def templates(words: list[str]) -> list[str]:
    """Escapes the words, since torchrun treats each argument of a rank as a string.Template."""
    return [word.replace("$", "$$") for word in words]


def installed(name: str) -> str | None:
    """Looks beside this program first, so that a virtual environment need not be active."""
    beside = os.path.dirname(os.path.realpath(sys.argv[0]))
    found = shutil.which(name, path=os.pathsep.join([beside, *os.get_exec_path()]))
    return found and os.path.abspath(found)


def _finetune_words(options: Namespace) -> int:
    """How many words name Overspill's own finetune: 0 if the script is the user's."""
    first, then = options.script[0], options.script[1:2]
    if options.module:
        return 0
    if os.path.isfile(first):
        ours = installed("overspill")
        return 2 if then == ["finetune"] and ours and os.path.samefile(first, ours) else 0
    return 2 if (first, then) == ("overspill", ["finetune"]) else int(first == "finetune")
