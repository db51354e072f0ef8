"""A DeepSpeed training script. With `import deepspeed` it runs under DeepSpeed, to the same losses.

python deepspeed_loop.py --deepspeed_config deepspeed_loop.json
torchrun --standalone --nproc-per-node 2 deepspeed_loop.py --deepspeed_config deepspeed_loop.json
"""

import argparse

import torch

import overspill as deepspeed

VOCABULARY, WIDTH = 8192, 128


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(VOCABULARY, WIDTH)
        self.block = torch.nn.Sequential(
            torch.nn.LayerNorm(WIDTH),
            torch.nn.Linear(WIDTH, 4 * WIDTH),
            torch.nn.GELU(),
            torch.nn.Linear(4 * WIDTH, WIDTH),
        )
        self.head = torch.nn.Linear(WIDTH, 16)

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        hidden = hidden + deepspeed.checkpointing.checkpoint(self.block, hidden)
        return torch.nn.functional.cross_entropy(self.head(hidden).float(), tokens % 16)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--local_rank", type=int, default=-1)
    args = deepspeed.add_config_arguments(parser).parse_args()

    deepspeed.init_distributed()
    torch.manual_seed(0)
    with deepspeed.zero.Init(config_dict_or_path=args.deepspeed_config):
        model = Model()
    with deepspeed.zero.GatheredParameters(model.head.bias, modifier_rank=0):
        if torch.distributed.get_rank() == 0:
            torch.nn.init.zeros_(model.head.bias)
    engine, *_ = deepspeed.initialize(args, model, model_parameters=model.parameters())

    data = torch.Generator().manual_seed(1)
    for step in range(args.steps):
        batch = torch.randint(64, (engine.train_batch_size(), 8), generator=data) * 127
        own = batch.chunk(engine.world_size)[engine.global_rank].to(engine.device)
        rate, total = engine.get_lr()[0], torch.zeros((), device=engine.device)
        for micro_batch in own.split(engine.train_micro_batch_size_per_gpu()):
            total += engine.backward(engine(micro_batch.flatten())).detach()
            engine.step()
        torch.distributed.all_reduce(total)
        if engine.global_rank == 0:
            loss, norm = total / engine.world_size, float(engine.get_global_grad_norm())
            print(f"step {step} loss {loss:.7f} norm {norm:.7f} lr {rate:.7f}")


if __name__ == "__main__":
    main()
