"""`accumulate` on several ranks, beside one process that takes all of their batches."""

import contextlib

import pytest
import ranks_support as ranks
import torch
import torch.distributed as dist
from interleaving_support import llama, plain_loop, text_loss
from ranks_support import on_ranks, outcomes_on_ranks
from support import assert_identical, mlp, tokens, weights

import overspill

SIZES = {"hidden_size": 256, "intermediate_size": 512}


def batches_of(rank, step, count=4):
    return [tokens(step + index, 4)[rank : rank + 1, :4] for index in range(count)]


def gradients(model):
    return [each.grad.clone() for each in model.parameters()]


def one_step_each(folder, variant):
    """With a collective of the script's own, and a hook on one rank only."""
    model = overspill.spill(make(variant), ranks.config(folder))
    if variant == "hook" and ranks.rank() == 1:
        model.model.norm.weight.register_hook(lambda gradient: gradient)
    found, marks = [], []

    def loss_of(ids):
        loss = text_loss(model)(ids)
        dist.all_reduce(mark := ids.sum())
        return loss - loss.detach() + mark

    for step in range(3):
        model.zero_grad()
        marks += map(
            round,
            torch.stack(overspill.accumulate(loss_of, batches_of(ranks.rank(), step))).tolist(),
        )
        found.append(gradients(model))
    return found, marks, overspill.stats(model)["accumulation"]


def make(variant):
    model = llama(**SIZES, tie_word_embeddings=variant != "plain")
    if variant == "reentrant":
        model.gradient_checkpointing_enable({"use_reentrant": True})
    return model


@pytest.mark.parametrize("variant", ["plain", "reentrant", "hook"])
def test_the_ranks_get_the_mean_of_the_plain_loops(variant, tmp_path):
    model, expected, marks = make(variant), [], []
    for step in range(3):
        model.zero_grad()
        own = [batches_of(rank, step) for rank in range(2)]
        plain_loop(lambda ids: text_loss(model)(ids) / 2, own[0] + own[1])
        expected.append(gradients(model))
        marks += [(one + other).sum().item() for one, other in zip(*own, strict=True)]
    for found, own_marks, order in on_ranks(2, one_step_each, tmp_path, variant):
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
        assert (own_marks, order) == (marks, "sequential" if variant == "hook" else "interleaved")


def start_engine(folder, count, model=None, memory_mib=8):
    config = {
        **ranks.config(folder, memory_mib),
        "gradient_accumulation_steps": count,
        "optimizer": {"type": "AdamW"},
    }
    return overspill.initialize(model=model or llama(**SIZES), config=config)[0]


def traffic_of_steps(folder):
    found = []
    for count in (1, 8):
        engine, totals = start_engine(folder, count), []
        for step in range(5):
            engine.accumulate(text_loss(engine), batches_of(ranks.rank(), step, count))
            stats = overspill.stats(engine)
            totals.append((stats["bytes_read"] + stats["bytes_written"], stats["bytes_sent"]))
        found.append(torch.tensor(totals[4]) - torch.tensor(totals[2]))
        del engine
    return found[1] / found[0]


def test_eight_micro_batches_move_and_send_the_bytes_of_one(tmp_path):
    assert torch.stack(on_ranks(2, traffic_of_steps, tmp_path)).max() <= 1.15


def with_and_without_resuming(folder):
    def steps(engine, first):
        for step in (first, first + 1):
            engine.accumulate(text_loss(engine), batches_of(ranks.rank(), step))
        return weights(engine.module)

    engine = start_engine(folder, 4)
    steps(engine, 0)
    engine.save_checkpoint(folder / "run")
    expected, resumed = steps(engine, 2), start_engine(folder, 4)
    resumed.load_checkpoint(folder / "run")
    return steps(resumed, 2), expected


def test_a_resumed_run_has_the_same_bits(tmp_path):
    assert_identical(*on_ranks(2, with_and_without_resuming, tmp_path)[0])


def fail_on_rank_1(folder):
    model = overspill.spill(llama(**SIZES), ranks.config(folder))

    def loss_of(batch):
        loss = text_loss(model)(batch[1])
        if (ranks.rank(), batch[0]) == (1, 2):
            raise ValueError("the user's own")
        return loss

    overspill.accumulate(loss_of, list(enumerate(batches_of(ranks.rank(), 0))))


def test_an_error_on_one_rank_ends_the_others(tmp_path):
    first, second = outcomes_on_ranks(2, fail_on_rank_1, tmp_path)
    assert (first.kind, second.kind) == ("RankError", "ValueError")
    assert "the user's own" in first.message


def count_before_the_model(folder):
    model, odd, counts = overspill.spill(make("plain"), ranks.config(folder)), [], []

    def loss_of(numbered):
        dist.all_reduce(count := torch.tensor(float(numbered[0])))
        loss = text_loss(model)(numbered[1])
        if numbered[0] == 5 and ranks.rank() == 0:
            odd.append(loss.item())
        return loss - loss.detach() + count

    for step in range(3):
        numbered = list(enumerate(batches_of(ranks.rank(), step), 4 * step))
        counts += map(round, torch.stack(overspill.accumulate(loss_of, numbered)).tolist())
    return counts, overspill.stats(model)["accumulation_reason"]


def test_a_collective_before_the_model_is_never_repeated_on_one_rank(tmp_path):
    for counts, reason in on_ranks(2, count_before_the_model, tmp_path):
        assert counts == list(range(0, 24, 2)) and "collective" in reason


def steps_under_no_sync(folder):
    found = []
    for unsynced in (0, 3, 4):
        engine = start_engine(folder, 4, mlp(256), memory_mib=128)  # no weight is gathered twice
        before = overspill.stats(engine)["bytes_sent"]
        for index in range(8):
            with engine.no_sync() if index % 4 < unsynced else contextlib.nullcontext():
                engine.backward(ranks.mlp_loss(engine, index))
                engine.step()
        found.append((weights(engine.module), overspill.stats(engine)["bytes_sent"] - before))
    return found


def test_no_sync_saves_the_reductions(tmp_path):
    (expected, usual_bytes), *others = on_ranks(2, steps_under_no_sync, tmp_path)[0]
    half_of_the_gradients = sum(each.nbytes for each in expected.values()) / 2
    for found, sent_bytes in others:
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
        assert usual_bytes - sent_bytes >= 5.5 * half_of_the_gradients
