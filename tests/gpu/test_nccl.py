"""Several ranks over NCCL, beside one plain PyTorch process."""

import multiprocessing
import os

import hf_support
import pytest
import random_programs
import ranks_support as ranks
import support
import torch
import torch.distributed as dist
from gpu_support import ADAMW, IS_FAKE, WIDE, assert_close
from ranks_support import language_loss, mean_history, mlp_loss
from support import assert_identical, mlp, run_engine, tiny, train, weights
from test_adafactor_muon import assert_matches_stock
from test_ranks_ddp import train_wrapped
from test_ranks_diverging import train_routed
from test_ranks_outsiders import train_with_a_head
from test_ranks_passes import sum_many_micro_batches
from torch.utils._pytree import tree_map_only

import overspill
from overspill.core.optim import pieces
from overspill.utils import safe_get_full_fp32_param as master


def on_gpus(count, function, *arguments):
    # A process that has touched a real GPU cannot fork, and who knows which import does.
    options = {} if IS_FAKE else {"context": multiprocessing.get_context("spawn")}
    return ranks.on_ranks(count, _on_a_gpu, function, arguments, seconds=200, **options)


def _on_a_gpu(function, arguments):
    if IS_FAKE:
        os.environ["FAKE_CUDA_GPUS"] = str(ranks.size())
    elif torch.cuda.device_count() < ranks.size():
        # NCCL refuses two ranks on one GPU of one host. As two hosts, they talk over sockets.
        os.environ.update(
            NCCL_HOSTID=f"rank{ranks.rank()}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1"
        )
        os.environ["LOCAL_WORLD_SIZE"] = "1"
    result = function(*arguments)
    assert "nccl" in dist.get_backend_config()
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, result)


def config(folder, device_memory="4MiB"):
    return ranks.config(folder, memory_mib=16, device_memory=device_memory)


def train_llama(folder, diverge, budget):
    model = overspill.spill(tiny("llama", seed=ranks.rank(), **WIDE), config(folder, budget))
    assert model.device.index == ranks.rank() % torch.cuda.device_count()
    optimizer = overspill.AdamW(model.parameters(), **ADAMW)
    first = train(model, optimizer, language_loss, steps=2)
    if diverge:
        model.generate(support.tokens(0).cuda(), max_new_tokens=1 + 3 * ranks.rank())
        if ranks.rank() == 0:
            overspill.save_checkpoint(folder / "run", model, optimizer)
        dist.barrier()
        overspill.load_checkpoint(folder / "run", model, optimizer)
    return torch.cat([first, train(model, optimizer, language_loss, steps=2, start=2)])


def llama_on_one_gpu():
    plain = tiny("llama", **WIDE).cuda()
    return train(plain, torch.optim.AdamW(plain.parameters(), **ADAMW), language_loss, steps=4)


@pytest.mark.parametrize("diverge", [pytest.param(False, marks=pytest.mark.smoke), True])
@pytest.mark.parametrize("budget", ["4MiB", "30MiB", "1GiB"])
def test_two_ranks_match_one(budget, diverge, tmp_path):
    histories = on_gpus(2, train_llama, tmp_path, diverge, budget)
    assert_close(mean_history(histories), llama_on_one_gpu())


def train_save_and_resume(folder, order):
    def start():
        settings = config(folder, "1GiB")
        settings["overspill"]["accumulation"] = order
        settings |= {"optimizer": {"type": "AdamW", "params": ADAMW}, "bf16": {"enabled": True}}
        settings |= {"gradient_clipping": 0.5, "gradient_accumulation_steps": 4}
        return overspill.initialize(model=tiny("llama", **WIDE, use_cache=False), config=settings)[
            0
        ]

    def steps(engine, first):
        for step in (first, first + 1):
            engine.accumulate(lambda i, step=step: language_loss(engine, 4 * step + i), range(4))
        stats = overspill.stats(engine)
        return stats["uploaded_bytes"] + stats["downloaded_bytes"]

    engine = start()
    before = steps(engine, 0)
    copied_bytes = steps(engine, 2) - before
    engine.save_checkpoint(folder / "run")
    steps(engine, 4)
    expected = [master(each) for each in engine.module.parameters()]
    del engine
    resumed = start()
    resumed.load_checkpoint(folder / "run")
    steps(resumed, 4)
    return copied_bytes, [master(each) for each in resumed.module.parameters()], expected


@pytest.mark.parametrize("order", ["auto", "sequential"])
def test_shards_that_fit_stay_on_the_gpus_and_resume_exactly(order, tmp_path):
    for copied_bytes, found, expected in on_gpus(2, train_save_and_resume, tmp_path, order):
        assert copied_bytes == 0
        assert_identical(found, expected)


def train_beside_ballast(folder, ballast_bytes):
    """Only rank 1 runs short of memory, and only rank 0 generates, from rank 1's shards."""
    from fake_cuda.native import panel

    panel.total_bytes = 96 << 20
    model = overspill.spill(tiny("llama", **WIDE), config(folder, None))
    optimizer = overspill.AdamW(model.parameters(), **ADAMW)
    history = [train(model, optimizer, language_loss, steps=2)]
    before, ballast = overspill.stats(model)["downloaded_bytes"], []
    for _ in range(8 * ranks.rank()):
        ballast.append(torch.empty(ballast_bytes // 8, dtype=torch.uint8, device="cuda"))
        model.model.norm.weight.sum()
    history.append(train(model, optimizer, language_loss, steps=2, start=2))
    logits = model(support.tokens(0).cuda()).logits.detach() if ranks.rank() == 0 else None
    dist.barrier()
    return overspill.stats(model)["downloaded_bytes"] - before, torch.cat(history), logits


@pytest.mark.fake
def test_a_rank_that_gives_memory_back_changes_no_bit(tmp_path):
    usual, short = (on_gpus(2, train_beside_ballast, tmp_path, each) for each in (0, 66 << 20))
    assert short[1][0] > 0 == usual[1][0]
    assert_identical([each[1:] for each in short], [each[1:] for each in usual])


def load_move_and_train(folder):
    model = overspill.from_pretrained(folder / "model", config(folder), device_map="auto")
    optimizer = overspill.AdamW(model.parameters(), **ADAMW)
    first = train(model, optimizer, language_loss, steps=2)
    if ranks.rank() == 0:
        model.cpu().save_pretrained(folder / "saved")
        model.cuda()
    dist.barrier()
    saved = weights(model)
    return torch.cat([first, train(model, optimizer, language_loss, steps=2, start=2)]), saved


def test_ranks_load_a_model_and_one_takes_it_to_the_cpu(tmp_path):
    tiny("llama", **WIDE).save_pretrained(tmp_path / "model")
    histories, saved = zip(*on_gpus(2, load_move_and_train, tmp_path), strict=True)
    assert_close(mean_history(histories), llama_on_one_gpu())
    assert_identical(weights(type(tiny("llama")).from_pretrained(tmp_path / "saved")), saved[1])


def average_in_16_bits(folder):
    """Gives this rank's own gradient and the mean, and then what fp16 with accumulation does."""
    plain = mlp(width=384).bfloat16()
    paged = overspill.spill(mlp(width=384).bfloat16(), config(folder))
    for model in (plain.cuda(), paged):
        mlp_loss(model, 0).backward()
    return plain[0].weight.grad, paged[0].weight.grad.clone(), train_in_fp16(folder)


def train_in_fp16(folder):
    settings = {
        **config(folder),
        "fp16": {"enabled": True, "initial_scale_power": 19, "hysteresis": 1},
        "optimizer": {"type": "AdamW", "params": ADAMW},
        "gradient_accumulation_steps": 2,
    }
    engine, *_ = overspill.initialize(model=mlp(width=384, depth=6), config=settings)
    history = run_engine(engine, mlp_loss, steps=5)
    return history, [master(each) for each in engine.module.parameters()], engine.loss_scale


@pytest.mark.filterwarnings("ignore:A gradient is not finite")
def test_16_bit_gradients_are_summed_in_32(tmp_path):
    parts, means, runs = zip(*on_gpus(3, average_in_16_bits, tmp_path), strict=True)
    expected = torch.stack(parts).double().mean(0).bfloat16()
    assert (means[0] != expected).float().mean() < 0.02  # in 16 bits, about a third differ
    actual = mean_history(history for history, *_ in runs)
    torch.testing.assert_close(actual, train_in_fp16(tmp_path)[0], rtol=1e-2, atol=0)
    for run in runs:
        assert_identical(run[1:], runs[0][1:])


def play_and_route(folder):
    return random_programs.play_all(folder), train_routed(folder, 2, ["experts"])


def test_random_programs_and_other_experts(tmp_path):
    programs, routed = zip(*on_gpus(2, play_and_route, tmp_path), strict=True)
    random_programs.check(programs)
    for result in routed:
        assert_close(result, train_routed(None, 2, ["experts"]))


def wrap_in_ddp_and_add_a_head(folder):
    """The references are stock DDP on the CPU."""
    device = f"cuda:{ranks.rank() % torch.cuda.device_count()}"
    runs = [
        (train_wrapped, "bucket view"),
        (train_wrapped, "no_sync"),
        (train_with_a_head, "adapter"),
    ]
    results = [(train(folder, case, device), train(None, case)) for train, case in runs]
    assert max(sum_many_micro_batches(folder, 40, device)) < 1
    return results


def test_ddp_parameters_that_are_not_paged_and_long_sums(tmp_path):
    for results in on_gpus(2, wrap_in_ddp_and_add_a_head, tmp_path):
        for actual, expected in results:
            assert_close(actual, expected)


def run_the_trainer(folder):
    rows = 4 // ranks.size()
    trainer = hf_support.our_trainer(folder, tiny("llama"), per_device_train_batch_size=rows)
    return hf_support.trained(trainer)


def test_the_trainer_on_two_ranks(tmp_path):
    hf_support.reset_accelerate()
    expected = run_the_trainer(tmp_path)
    for log in on_gpus(2, run_the_trainer, tmp_path):
        assert_close(log, expected)


def with_compact_state(folder, budget):
    pieces._GPU_ELEMENTS = 512
    for case in ("adafactor", "muon"):
        assert_matches_stock(case, torch.bfloat16, config(folder, budget))
    found = []
    for kind in (overspill.AdamW8bit, overspill.AdamW):
        model = overspill.spill(mlp(300, 3).bfloat16(), config(folder, budget))
        found.append(train(model, kind(model.parameters()), mlp_loss, steps=6)[:, 0])
    torch.testing.assert_close(*found, rtol=2e-3, atol=0)


@pytest.mark.parametrize("budget", ["4MiB", "64MiB"])
def test_8bit_state_adafactor_and_muon(budget, tmp_path):
    on_gpus(2, with_compact_state, tmp_path, budget)
