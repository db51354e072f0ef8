"""Ranks that do different things: the result is right, or all get an error."""

import contextlib
import copy
import gc
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import ranks_support as ranks
import support
import torch
import torch.distributed as dist
from ranks_support import language_loss, mlp_loss, on_ranks, outcomes_on_ranks
from support import assert_identical, mlp, tiny, train, weights

import overspill
from overspill.core.ranks import job
from overspill.core.ranks.shards import Shards

WIDTH = 256  # so that the stage holds only a few layers


class Routed(torch.nn.Module):
    """Takes the path that it is told to."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(16))

    def forward(self, x, path):
        for index in path:
            x = x + self.layers[index](x).tanh()
        return x.pow(2).mean()


def path_of(kind, rank, step):
    match kind:
        case "experts":  # three blocks of a shared layer and four experts; the last gets no tokens
            return [i for at in (0, 5, 10) for i in (at, at + 1 + (rank + step + at) % 3)] + [15]
        case "calls":
            return [0, 1, *[2, 3] * (1 + rank * (step + 1)), 4]
        case "orders":
            return list(range(16))[:: -1 if (rank + step) % 2 else 1]
    generator = torch.Generator().manual_seed(100 * step + rank)
    length = int(torch.randint(1, 30, (), generator=generator))
    return torch.randint(16, (length,), generator=generator).tolist()


KINDS = ["experts", "calls", "orders", "random"]


def train_routed(folder, count, kinds=KINDS):
    """With no folder it is the reference, which takes every rank's path in turn."""
    results = {}
    for kind in kinds:

        def loss_of(model, step, kind=kind):
            losses = []
            for rank in range(count) if folder is None else [ranks.rank()]:
                x = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(step + rank))
                losses.append(model(x.to(support.device_of(model)), path_of(kind, rank, step)))
            return sum(losses) / len(losses)

        model = Routed()
        if folder is not None:
            overspill.spill(model, ranks.config(folder, device_memory="2MiB"))
        optimizer = (torch.optim if folder is None else overspill).SGD(
            model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.1
        )
        results[kind] = train(model, optimizer, loss_of, 4, micro_steps=2)[:, 1], weights(model)
    return results


@pytest.mark.parametrize("count", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_other_branches_experts_and_numbers_of_calls(count, tmp_path):
    expected = train_routed(None, count)
    for result in on_ranks(count, train_routed, tmp_path, count):
        torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-6)
        # Weight decay would have moved the expert that no rank used.
        assert_identical(result["experts"][1]["layers.4.weight"], Routed().layers[4].weight.data)


def generate_then_train(folder, lengths):
    model = tiny("llama").eval()
    if folder is not None:
        overspill.spill(model, ranks.config(folder))
    optimizer = (torch.optim if folder is None else overspill).SGD(model.parameters(), lr=0.1)
    outputs = []
    for step in range(2):
        for length in lengths if folder is None else [lengths[ranks.rank()]]:
            options = {"min_new_tokens": length, "max_new_tokens": length, "pad_token_id": 0}
            with torch.inference_mode(step == 0):
                outputs.append(model.generate(support.tokens(0), do_sample=False, **options))
        if folder is not None and step == 1:
            dist.barrier()
        train(model, optimizer, language_loss, steps=1, start=step)
    return outputs, weights(model)


def test_generation_that_ends_early(tmp_path):
    tokens, expected = generate_then_train(None, [2, 5])
    for rank, result in enumerate(on_ranks(2, generate_then_train, tmp_path, [2, 5])):
        assert_identical(result[0], tokens[rank::2])
        torch.testing.assert_close(result[1], expected)


def work_on_rank_0_alone(folder, others):
    model = mlp(width=WIDTH, depth=12)
    if folder is not None:
        overspill.spill(model, ranks.config(folder))
    optimizer = (torch.optim if folder is None else overspill).SGD(model.parameters(), lr=0.1)
    inputs, seen = torch.ones(2, WIDTH, requires_grad=True), []
    for step in range(2):
        train(model, optimizer, mlp_loss, steps=2, start=2 * step)
        if ranks.rank() == 0:
            old = weights(model)
            model.load_state_dict({name: value / 2 for name, value in old.items()})
            seen.append(model(inputs).detach())
            model.load_state_dict(old)
            seen.append(torch.autograd.grad(model(inputs).sum(), inputs)[0])
        if others == "wait at a barrier" and folder is not None:
            dist.barrier()
    train(model, optimizer, mlp_loss, steps=2)
    before = folder and overspill.stats(model)["bytes_fetched"]
    train(model, optimizer, mlp_loss, steps=1)
    if folder is None:
        return seen, weights(model)
    assert overspill.stats(model)["bytes_fetched"] == before  # they are back in step
    dist.destroy_process_group()
    assert model(inputs).isfinite().all()
    if ranks.rank() != 0:
        return None
    time.sleep(0.3)  # the others have let go of their models, and are leaving
    torch.save(model.state_dict(), folder / "model.pt")
    return seen, torch.load(folder / "model.pt")


@pytest.mark.parametrize("others", ["go on", "wait at a barrier"])
def test_evaluating_editing_and_saving_on_rank_0_alone(others, tmp_path):
    result = on_ranks(3, work_on_rank_0_alone, tmp_path, others)[0]
    torch.testing.assert_close(result, work_on_rank_0_alone(None, others), rtol=1e-4, atol=1e-6)


def serve_late_what_nobody_waits_for(folder):
    """Rank 1's shard of so small a weight is empty, so rank 0's fetch does not wait for it."""
    may_serve, served, serve = threading.Event(), threading.Event(), Shards._serve

    def serve_late(shards, request):
        may_serve.wait()
        serve(shards, request)
        served.set()

    Shards._serve = serve_late
    kept = overspill.spill(mlp(), ranks.config(folder))
    small = overspill.spill(torch.nn.Linear(1, 1, bias=False), ranks.config(folder))
    if ranks.rank() == 0:
        small.weight.detach().clone()
    dist.barrier()
    del small
    gc.collect()
    for _ in range(2):  # the first tells the coordinator of the drop
        overspill.spill(torch.nn.Linear(1, 1), ranks.config(folder))
    may_serve.set()
    assert served.wait(30)
    train(kept, overspill.SGD(kept.parameters(), lr=0.1), mlp_loss, steps=1)


def test_a_request_may_reach_a_rank_with_an_empty_shard_after_the_weight_has_gone(tmp_path):
    on_ranks(2, serve_late_what_nobody_waits_for, tmp_path)


def part_ways(folder, how):
    first = ranks.rank() == 0
    model = mlp(width=32 if how == "another model" and not first else 64)
    timeout = 4 if how in ("a barrier on one", "busy for ever") else None
    overspill.spill(model, ranks.config(folder, rank_timeout=timeout))
    optimizer = overspill.SGD(model.parameters(), lr=0.1)
    train(model, optimizer, mlp_loss, steps=1)
    match how:
        case "an edit" if not first:
            model[2].weight.data[0, 0] += 1
        case "another rate" if not first:
            optimizer.param_groups[0]["lr"] = 0.2
        case "clipping on one":
            mlp_loss(model, 0).backward()
            if first:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-4)
            optimizer.step()
        case "one more backward" if not first:
            mlp_loss(model, 0).backward()
        case "gradients cleared on one":
            mlp_loss(model, 0).backward()
            if first:
                model[4].weight.grad = None
            optimizer.step()
        case "fewer batches" if not first:
            return
        case "a barrier on one" if not first:
            with contextlib.suppress(RuntimeError):
                dist.barrier()
        case "busy for ever" if not first:
            job.current_job().group.wait_until(lambda: False, seconds=30)
    train(model, optimizer, mlp_loss, steps=1)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("an edit", r"2\.weight has other values on ranks 1 and 2 than on rank 0"),
        ("another model", r"rank 0 has .*16384 bytes.* ranks 1 and 2 .*4096 bytes"),
        ("another rate", r"0\.weight .*lr 0\.1.* ranks 1 and 2 .*lr 0\.2"),
        ("clipping on one", r"0\.weight .*clipped or scaled by 0\.0.* ranks 1 and 2 .* by 1\.0"),
        ("one more backward", r"ranks 1 and 2 are at backward\(\); rank 0 is at step\(\)"),
        ("gradients cleared on one", r"ranks 1 and 2 the gradient of 4\.weight"),
        (
            "fewer batches",
            r"rank 0 is at backward\(\); ranks 1 and 2 are at the end of the program",
        ),
        ("a barrier on one", r"backward\(\); ranks 1 and 2 are in torch.distributed.barrier\(\)"),
        ("busy for ever", r"for 4 s: rank 0 is at backward\(\); ranks 1 and 2 are elsewhere"),
    ],
)
def test_what_cannot_be_right_is_an_error_on_every_rank(how, message, tmp_path):
    outcomes = outcomes_on_ranks(3, part_ways, tmp_path, how, seconds=60)
    for outcome in outcomes[:1] if how == "fewer batches" else outcomes:
        assert outcome.kind == "RankError", outcome.trace
        assert re.search(message, outcome.message), outcome.message


def add_a_layer_late(folder):
    model = overspill.spill(mlp(), ranks.config(folder))
    model.append(torch.nn.Linear(64, 64))
    with pytest.raises(overspill.Error, match=r"8\.(weight|bias) was added.*spill\(model\) again"):
        mlp_loss(model, 0).backward()
    return True


def test_a_parameter_that_the_ranks_do_not_share_is_refused(tmp_path):
    assert all(on_ranks(2, add_a_layer_late, tmp_path))


def use_a_copy_on_one_rank(folder):
    model = overspill.spill(mlp(), ranks.config(folder))
    reference = copy.deepcopy(model) if ranks.rank() == 1 else None
    train(model, overspill.SGD(model.parameters(), lr=0.1), mlp_loss)
    if reference is not None:
        with pytest.raises(overspill.Error, match=r"spill\(copy\)"):
            mlp_loss(reference, 0).backward()
    return reference and weights(reference)


def test_a_deep_copy_is_the_ranks_own(tmp_path):
    assert_identical(on_ranks(2, use_a_copy_on_one_rank, tmp_path)[1], weights(mlp()))


def use_the_model_on_two_threads(folder):
    plain = mlp(width=WIDTH, depth=12)
    model = overspill.spill(copy.deepcopy(plain), ranks.config(folder))
    inputs = torch.ones(2, WIDTH)
    with ThreadPoolExecutor() as pool:
        other = pool.submit(lambda: [model(inputs).detach() for _ in range(3)])
        own = [model(inputs).detach() for _ in range(3)]
    assert_identical([*own, *other.result()], [plain(inputs).detach()] * 6)


def test_another_thread_issues_no_collective(tmp_path):
    on_ranks(2, use_the_model_on_two_threads, tmp_path)


def average_by_hand(folder):
    model = overspill.spill(mlp(), ranks.config(folder))
    mlp_loss(model, 0).backward()
    before = model[0].weight.grad.clone()
    dist.all_reduce(model[0].weight.grad)
    dist.broadcast(model[2].weight.data, 1)
    assert_identical(model[0].weight.grad.clone(), 2 * before)
    overspill.SGD(model.parameters(), lr=1).step()
    torch.testing.assert_close(model[0].weight.clone(), mlp()[0].weight - 2 * before)


def test_the_users_collectives_take_paged_tensors(tmp_path):
    on_ranks(2, average_by_hand, tmp_path)


def edit_gradients_in_hooks(folder):
    model = mlp(width=512, depth=6)
    if folder is not None:
        overspill.spill(model, ranks.config(folder, memory_mib=12))

    def edit(weight):
        weight.grad = weight.grad * (weight > 0)
        weight.grad.add_(weight.detach(), alpha=1e-3)
        assert weight.grad.abs().max() == weight.grad.abs().max() > 0

    for layer in model[::2]:
        layer.weight.register_post_accumulate_grad_hook(edit)
    optimizer = (torch.optim if folder is None else overspill).SGD(model.parameters(), lr=1)
    return train(model, optimizer, mlp_loss)[:, 1], weights(model)


def test_a_hook_has_its_gradient_to_itself(tmp_path):
    expected = edit_gradients_in_hooks(None)
    for result in on_ranks(2, edit_gradients_in_hooks, tmp_path):
        torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-5)


def use_an_old_gradient_in_a_hook(folder):
    model = overspill.spill(mlp(), ranks.config(folder))
    mlp_loss(model, 0).backward()
    kept = model[6].weight.grad
    model[0].weight.register_hook(lambda gradient: gradient + kept)
    mlp_loss(model, 1).backward()


def test_a_gradient_that_is_being_averaged_is_not_read(tmp_path):
    for outcome in outcomes_on_ranks(2, use_an_old_gradient_in_a_hook, tmp_path):
        assert "while the ranks are averaging it" in outcome.message


def keep_things_on_rank_0(folder):
    model = overspill.spill(mlp(), ranks.config(folder))
    optimizer = overspill.SGD(model.parameters(), lr=1)
    overspill.save_checkpoint(folder / "run", model, optimizer)
    mlp_loss(model, 0).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
    if ranks.rank() == 0:
        torch.save(model[0].weight.grad, folder / "gradient.pt")
        assert_identical(torch.load(folder / "gradient.pt"), model[0].weight.grad.clone())
    optimizer.step()
    layers = model[::2] if ranks.rank() == 0 else []
    lazy = [layer.weight.detach().t().contiguous() for layer in layers]
    expected = [each.clone() for each in lazy]
    overspill.load_checkpoint(folder / "run", model, optimizer)
    assert_identical([each.clone() for each in lazy], expected)


def test_what_one_rank_has_read_stays_as_it_was(tmp_path):
    on_ranks(2, keep_things_on_rank_0, tmp_path)


def load_on_rank_0_first(folder):
    dist.init_process_group("gloo")
    if ranks.rank() == 0:
        with pytest.raises(overspill.RankError, match="waited 1 s for rank 1.*behind a barrier"):
            overspill.spill(mlp(), ranks.config(folder, rank_timeout=1))
    dist.barrier()


def test_loading_on_one_rank_first_is_no_hang(tmp_path):
    on_ranks(2, load_on_rank_0_first, tmp_path)


def copy_then_take_rank_0s_edit(folder):
    model = overspill.spill(mlp(), ranks.config(folder))
    backup = model[0].weight.detach().t().contiguous()  # a lazy copy
    if ranks.rank() == 0:
        model.load_state_dict(mlp(seed=7).state_dict())
    overspill.spill(model, ranks.config(folder))
    return weights(model), backup.clone()


def test_a_copy_keeps_its_values_when_the_model_takes_rank_0s(tmp_path):
    for edited, backup in on_ranks(2, copy_then_take_rank_0s_edit, tmp_path):
        assert_identical(edited, weights(mlp(seed=7)))
        assert_identical(backup, mlp()[0].weight.detach().t().contiguous())
