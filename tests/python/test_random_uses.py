"""Random uses of weights and gradients give plain PyTorch's numbers, on one rank and on two."""

import pytest
import random_uses
from ranks_support import on_ranks

pytestmark = [
    pytest.mark.timeout(0),
    pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate"),
]


def test_on_one_rank(tmp_path):
    random_uses.check([random_uses.play_all(tmp_path)])


def test_on_two_ranks(tmp_path):
    seconds = 60 + 5 * len(random_uses.SEEDS)
    random_uses.check(on_ranks(2, random_uses.play_all, tmp_path, seconds=seconds))
