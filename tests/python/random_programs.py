"""Seeded programs that mix all that ranks may do, beside plain PyTorch."""

import copy
import os
import random

import ranks_support as ranks
import torch
import torch.distributed as dist
from support import device_of, weights

import overspill

SEEDS = int(os.environ.get("OVERSPILL_TEST_SEEDS", 2))
WIDTHS = [3, 130, 300, 700, 1500]
ACTIONS = ["backward"] * 4 + ["step"] * 3 + ["look", "edit", "swap", "barrier", "save", "load"]


def build(chance):
    torch.manual_seed(0)
    blocks = [
        torch.nn.Sequential(torch.nn.Linear(96, width), torch.nn.Tanh(), torch.nn.Linear(width, 96))
        for width in chance.choices(WIDTHS, k=8)
    ]
    blocks[0][0].requires_grad_(False)
    return torch.nn.ModuleList(blocks)


def loss_on(model, path, seed):
    x = torch.randn(2, 96, generator=torch.Generator().manual_seed(seed))
    x = x.to(device_of(model))
    for index in path:
        x = x + model[index](x) / 4
    return x.pow(2).mean()


def play(seed, count, folder):
    """Every rank draws the whole program. With no folder, one process plays all of the ranks."""
    chance = random.Random(seed)
    model, seen, saved = build(chance), [], None
    memory_mib = chance.choice([9, 64])
    if folder is not None:
        on_gpu = "1GiB" if seed % 2 else "3MiB"
        overspill.spill(model, ranks.config(folder, memory_mib, device_memory=on_gpu))
    kind = overspill.SGD if folder else torch.optim.SGD
    optimizer = kind(model.parameters(), lr=0.02, momentum=0.5, weight_decay=0.01)
    for turn in range(40):
        action, block, actor = chance.choice(ACTIONS), chance.randrange(8), chance.randrange(count)
        alike, flag = chance.random() < 0.5, chance.random() < 0.5
        paths = [chance.choices(range(8), k=chance.randint(1, 10)) for _ in range(count)]
        paths = [list(range(8))] * count if alike else paths
        acts = folder is None or ranks.rank() == actor
        weight = model[block][2].weight
        if action == "backward":
            own = [ranks.rank()] if folder else range(count)
            (sum(loss_on(model, paths[r], turn + r) for r in own) / len(own)).backward()
        elif action == "step":
            seen.append((None, torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)))
            optimizer.step()
            optimizer.zero_grad(set_to_none=flag)
        elif action == "look" and acts:
            gradient = weight if weight.grad is None else weight.grad
            seen.append((actor, (loss_on(model, paths[0], turn) + gradient.sum()).detach()))
        elif action == "edit":
            weight.data[block : block + 40].sub_(weight.data.mean())
        elif action == "swap" and acts:
            old = weight.detach().clone()
            weight.data.mul_(2)
            seen.append((actor, loss_on(model, [block], turn).detach()))
            weight.data.copy_(old)
        elif action == "barrier" and folder and count > 1:
            dist.barrier()
        elif action == "save" and folder:
            saved = overspill.save_checkpoint(folder / str(seed), model, optimizer, wait=flag)
        elif action == "save":
            saved = weights(model), copy.deepcopy(optimizer.state_dict())
        elif action == "load" and saved and folder:
            overspill.load_checkpoint(folder / str(seed), model, optimizer)
        elif action == "load" and saved:
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(copy.deepcopy(saved[1]))
            optimizer.zero_grad()
    return seen, weights(model)


def play_all(folder):
    return [play(seed, ranks.size(), folder) for seed in range(SEEDS)]


def check(results):
    """Takes each rank's result of `play_all`."""
    for seed in range(SEEDS):
        seen, expected = play(seed, len(results), None)
        for rank, result in enumerate(results):
            own = [each for each in seen if each[0] in (None, rank)]
            torch.testing.assert_close(
                result[seed],
                (own, expected),
                rtol=1e-3,
                atol=1e-5,
                check_device=False,
                msg=lambda text, seed=seed: f"seed {seed}: {text}",
            )
