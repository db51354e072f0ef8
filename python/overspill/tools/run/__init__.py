"""`overspill run`: runs a program that was written for DeepSpeed, with its source unchanged.

The command puts the folder `site` on PYTHONPATH, so every Python below it starts with `install`.
Nothing that is imported then may import PyTorch or transformers: most of those never train.
"""

import sys

from overspill.tools.run import aliases, patches


def install() -> None:
    sys.meta_path[:0] = [aliases.Finder(), patches.Finder()]
