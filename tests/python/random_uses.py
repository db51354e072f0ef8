"""Seeded programs that use aliases, hooks, stale graphs and checkpoints, beside plain PyTorch."""

import copy
import os
import random

import numpy as np
import ranks_support as ranks
import torch
from support import weights
from torch.nn.utils import clip_grad_norm_, parameters_to_vector, vector_to_parameters

import overspill

FIRST_SEED = int(os.environ.get("OVERSPILL_TEST_FIRST_SEED", 0))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("OVERSPILL_TEST_SEEDS", 12)))
TURNS = 50
WIDTH = 6

OPTIMIZERS = [
    ("SGD", {"lr": 0.02, "momentum": 0.5, "dampening": 0.1, "weight_decay": 0.1}),
    ("AdamW", {"lr": 0.01, "eps": 1e-3}),  # a smaller eps would magnify the gradients' rounding
    ("Adagrad", {"lr": 0.01, "eps": 1e-2, "lr_decay": 0.1}),
]
ALIASES = [
    lambda tensor: tensor,
    lambda tensor: tensor[1:],
    lambda tensor: tensor.t().data,
    torch._neg_view,
    lambda tensor: tensor.numpy(),
    lambda tensor: np.asarray(tensor[2:4]),
    lambda tensor: torch.from_dlpack(tensor[..., ::2]),
    np.from_dlpack,
]
WRITES = [
    lambda tensor: tensor.mul_(0.9),
    lambda tensor: tensor.zero_(),
    lambda tensor: tensor[1].add_(0.1),
    lambda tensor: torch.mul(tensor, 0.8, out=tensor),
    lambda tensor: torch._foreach_mul_([tensor], 0.7),
    lambda tensor: torch._foreach_add_([tensor[:2], tensor[3:]], 0.05),
]


def snapshot(value):
    return torch.tensor(value) if isinstance(value, np.ndarray) else value.detach().clone()


class Program:
    """Every rank draws and runs all of it. With no folder, plain PyTorch plays all the ranks."""

    def __init__(self, seed, rank_count, folder):
        self.chance, self.rank_count, self.folder = random.Random(seed), rank_count, folder
        self.checkpoints = folder and folder / str(seed)
        self.seen, self.aliases, self.hooks, self.saved = [], [], [], None
        torch.manual_seed(seed)
        self.model = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.model[3].weight = self.model[1].weight
        self.parameters = list(self.model.parameters())
        for action in self.chance.choices([self.alias_a_weight, self.hook, self.look], k=2):
            action()
        if folder is not None:
            overspill.spill(self.model, ranks.config(folder))
        self.listed = self.parameters + self.chance.sample(
            self.parameters, self.chance.randrange(3)
        )
        self.kind, self.options = self.chance.choice(OPTIMIZERS)
        self.optimizer = self.new_optimizer()

    def run(self):
        actions = [
            *[self.backward, self.step, self.write_an_alias] * 3,
            *[self.alias_a_weight, self.alias_a_gradient, self.assign_data, self.assign_a_gradient],
            *[self.flatten, self.drop_an_alias, self.hook, self.edit, self.edit, self.clip],
            *[self.use_a_stale_graph, self.zero_grad, self.save, self.resume, self.look],
            self.alias_on_one_rank,
        ]
        for action in self.chance.choices(actions, k=TURNS):
            action()
            # Aliases are read before anything else touches what they alias.
            self.seen.append({action.__name__: [snapshot(each) for each in self.aliases]})
        self.look()
        return self.seen

    def new_optimizer(self):
        kind = getattr(overspill if self.folder else torch.optim, self.kind)
        return kind(self.listed, **self.options)

    def pick(self):
        return self.chance.choice(self.parameters)

    def draw(self, *shape):
        generator = torch.Generator().manual_seed(self.chance.getrandbits(32))
        return torch.randn(shape, generator=generator) / 4

    def keep(self, alias):
        self.aliases = [*self.aliases[-5:], alias]

    def loss(self, path):
        batches = list(self.draw(self.rank_count, 2, WIDTH))
        own = [batches[ranks.rank()]] if self.folder else batches
        x = torch.cat(own).requires_grad_()
        for index in path:
            x = x + self.model[index](x).tanh() / 2
        return x.pow(2).mean()

    def backward(self):
        self.loss(self.chance.choices(range(4), k=self.chance.randint(1, 5))).backward()

    def step(self):
        self.optimizer.step()
        if self.chance.random() < 0.6:
            self.zero_grad()

    def zero_grad(self):
        self.optimizer.zero_grad(set_to_none=self.chance.random() < 0.5)

    def clip(self):
        self.seen.append(clip_grad_norm_(self.parameters, 0.1))

    def alias_a_weight(self):
        self.keep(self.chance.choice(ALIASES)(self.pick().detach()))

    def alias_a_gradient(self):
        alias_of, gradient = self.chance.choice(ALIASES), self.pick().grad
        if gradient is not None:
            self.keep(alias_of(gradient))

    def assign_data(self):
        parameter = self.pick()
        value = self.draw(2, *parameter.shape)
        parameter.data = value[1]
        if self.chance.random() < 0.7:
            self.keep(value)

    def assign_a_gradient(self):
        parameter = self.pick()
        parameter.grad = value = self.draw(*parameter.shape)
        if self.chance.random() < 0.7:
            self.keep(self.chance.choice(ALIASES)(value))

    def flatten(self):
        vector = parameters_to_vector(self.parameters).detach()
        vector_to_parameters(vector, self.parameters)
        self.keep(vector)

    def write_an_alias(self):
        if self.aliases:
            alias = self.chance.choice(self.aliases)
            alias[...] = alias * 0.5 + 0.01

    def alias_on_one_rank(self):
        """As a logger on one rank would. The others must not wait for it, or part from it."""
        parameter, actor = self.pick(), self.chance.randrange(self.rank_count)
        tensor = self.chance.choice([parameter.data, parameter.grad])
        if ranks.rank() == actor and type(tensor) is not torch.Tensor and tensor is not None:
            self.logged = tensor.numpy()

    def drop_an_alias(self):
        if self.aliases:
            self.aliases.pop(self.chance.randrange(len(self.aliases)))

    def hook(self):
        """On several ranks a hook sees that rank's part, so it only keeps or scales it."""
        parameter, kind = self.pick(), self.chance.randrange(3)
        if kind == 0:
            self.hooks.append(parameter.register_hook(lambda gradient: gradient / 2))
        elif kind == 1:
            keep = parameter.register_post_accumulate_grad_hook(lambda each: self.keep(each.grad))
            self.hooks.append(keep)
        elif self.hooks:
            self.hooks.pop().remove()

    def edit(self):
        parameter, write = self.pick(), self.chance.choice(WRITES)
        tensor = self.chance.choice([parameter.data, parameter.grad])
        if tensor is not None:
            write(tensor)

    def use_a_stale_graph(self):
        """Autograd's own `grad` sets no `.grad`, so a refusal half way leaves nothing behind."""
        loss, weight = self.loss([0, 1]), self.model[self.chance.randrange(3)].weight
        with torch.no_grad():
            self.chance.choice(WRITES)(weight)
        try:
            torch.autograd.grad(loss, self.model[0].weight)
        except RuntimeError as error:
            if "modified by an inplace operation" not in str(error):
                raise
            self.seen.append(True)
        else:
            self.seen.append(False)

    def save(self):
        wait = self.chance.random() < 0.5
        if self.folder:
            overspill.save_checkpoint(self.checkpoints, self.model, self.optimizer, wait=wait)
        self.saved = weights(self.model), self.folder or copy.deepcopy(self.optimizer.state_dict())

    def resume(self):
        if self.saved is None:
            return
        self.optimizer = self.new_optimizer()
        if self.folder:
            overspill.load_checkpoint(self.checkpoints, self.model, self.optimizer)
        else:
            self.model.load_state_dict(self.saved[0])
            self.optimizer.load_state_dict(copy.deepcopy(self.saved[1]))
            self.optimizer.zero_grad()

    def look(self):
        gradients = [snapshot(each.grad) for each in self.parameters if each.grad is not None]
        self.seen.append({"weights": weights(self.model), "gradients": gradients})


def play_all(folder):
    results = []
    for seed in SEEDS:
        try:
            results.append(Program(seed, ranks.size(), folder).run())
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
    return results


def check(results):
    """Takes each rank's result of `play_all`."""
    for seed, *seen in zip(SEEDS, *results, strict=True):
        expected = Program(seed, len(results), None).run()
        for each in seen:
            torch.testing.assert_close(
                each, expected, rtol=1e-3, atol=1e-5, msg=lambda text, s=seed: f"seed {s}: {text}"
            )
