"""Seeded programs on CPU ranks. tests/gpu plays them on GPUs."""

import pytest
import random_programs
from ranks_support import on_ranks


@pytest.mark.timeout(0)
def test_random_programs(tmp_path):
    seconds = 60 * random_programs.SEEDS
    random_programs.check(on_ranks(3, random_programs.play_all, tmp_path, seconds=seconds))
