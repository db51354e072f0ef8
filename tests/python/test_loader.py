"""A data loader goes on where it was."""

import itertools
import random

import pytest
import torch

import overspill
from overspill import random_state


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(random.sample(range(10), 10))


class Counting(list):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index)


def seeded():
    return torch.Generator().manual_seed(torch.initial_seed())


LOADERS = {
    "shuffled": lambda kind: kind(range(10), 3, shuffle=True),
    "unbatched": lambda kind: kind(range(4), None, shuffle=True),
    "own generator": lambda kind: kind(range(10), 3, shuffle=True, generator=seeded()),
    "weighted": lambda kind: kind(
        range(10), 3, sampler=torch.utils.data.WeightedRandomSampler(range(1, 11), 10)
    ),
    "workers": lambda kind: kind(range(10), 3, shuffle=True, num_workers=1),
    "lasting workers": lambda kind: kind(
        range(10), 3, shuffle=True, num_workers=1, persistent_workers=True
    ),
    "stream": lambda kind: kind(Stream(), 3),
}


def take(batches, count):
    """With a draw after each, as dropout makes."""
    taken = itertools.islice(batches, count)
    return [(torch.as_tensor(batch).tolist(), torch.rand(()).item()) for batch in taken]


def start(name, seed, kind=overspill.DataLoader):
    torch.manual_seed(seed)
    random.seed(seed)
    loader = LOADERS[name](kind)
    return loader, itertools.chain.from_iterable(itertools.repeat(loader))


@pytest.mark.parametrize("stop", [0, 2, 4, 5])
@pytest.mark.parametrize("name", LOADERS)
def test_it_resumes_in_the_order_of_pytorchs_own(name, stop):
    expected = take(start(name, 0, torch.utils.data.DataLoader)[1], 11)
    loader, batches = start(name, 0)
    assert take(batches, stop) == expected[:stop]
    state, generators = loader.state_dict(), random_state.capture()

    loader, batches = start(name, 1)
    loader.load_state_dict(state)
    assert loader.state_dict()["batches"] == state["batches"]
    random_state.restore(generators)
    assert take(batches, 11 - stop) == expected[stop:]


@pytest.mark.parametrize("name", ["own generator", "lasting workers"])
def test_it_resumes_between_passes(name):
    loader, _ = start(name, 0)
    take(loader, 99)
    state, generators = loader.state_dict(), random_state.capture()
    expected = take(loader, 99)
    loader, _ = start(name, 1)
    loader.load_state_dict(state)
    random_state.restore(generators)
    assert take(loader, 99) == expected


def test_skipping_reads_no_data_and_other_data_starts_afresh():
    loader = overspill.DataLoader(Counting(range(100)), 10, shuffle=True)
    take(loader, 9)
    resumed = overspill.DataLoader(Counting(range(100)), 10, shuffle=True)
    resumed.load_state_dict(loader.state_dict())
    assert len(list(resumed)) == 1 and resumed.dataset.reads == 10

    other = overspill.DataLoader(range(100), 20)
    with pytest.warns(UserWarning, match="starts a new pass"):
        other.load_state_dict(loader.state_dict())
    assert len(list(other)) == 5


def test_a_pass_whose_last_batch_was_taken_by_hand_has_ended():
    loader = overspill.DataLoader(range(10), 3)
    batches = iter(loader)
    assert len([next(batches) for _ in range(len(batches))]) == 4
    del batches
    loader.load_state_dict(loader.state_dict())
    assert len(list(loader)) == 4
