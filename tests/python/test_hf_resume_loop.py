"""A Trainer resumes at the point of its loop where it saved, and does all that was to follow."""

import random
import shutil

import datasets
import pytest
import torch
import transformers
from hf_support import options, reset_accelerate
from ranks_support import on_ranks
from support import assert_identical, weights
from test_hf_resume import ROWS, Masking, Model, make
from transformers.trainer_jit_checkpoint import JITCheckpointCallback

import overspill
from overspill.hf import trainer_loop

pytestmark = pytest.mark.filterwarnings("ignore:The optimizer takes the settings")
STEPS = {"max_steps": 7, "save_steps": 1, "eval_strategy": "epoch"}


@pytest.fixture(autouse=True)
def fresh_accelerate():
    reset_accelerate()
    yield
    reset_accelerate()


class Passes(torch.utils.data.IterableDataset):
    """Each pass has another order, and five batches, so that its last step is short."""

    def __iter__(self):
        return iter(random.sample(ROWS, 10))


def shuffled_stream():
    rows = datasets.Dataset.from_list([{"x": row["x"].tolist()} for row in ROWS])
    return rows.to_iterable_dataset(2).shuffle(seed=1, buffer_size=4).with_format("torch")


class Meddling(transformers.TrainerCallback):
    """Each event leaves its mark on the run."""

    def edit(self, args, state, control, model, optimizer, **_):
        model.bias.data.add_(torch.rand(8) / 100)
        optimizer.param_groups[0]["eps"] *= 2

    on_step_begin = on_step_end = on_epoch_end = on_epoch_begin = edit

    def on_evaluate(self, *args, **kwargs):
        self.edit(*args, **kwargs)

    def on_save(self, *_, train_dataloader, **__):
        train_dataloader.collate_fn(ROWS[:1])


class Cutting(Meddling):
    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop = state.global_step == 2

    def on_save(self, args, state, control, **_):
        control.should_epoch_stop |= state.global_step == 3


class CuttingInAStep(transformers.TrainerCallback):
    has_cut = False

    def on_substep_end(self, args, state, control, **_):
        control.should_epoch_stop = state.global_step == 1 and not self.has_cut
        self.has_cut |= control.should_epoch_stop


def trainer(folder, data=lambda: ROWS, callbacks=(Meddling,), seed=0, **changes):
    keywords = {"train_dataset": data(), "data_collator": Masking(), "callbacks": list(callbacks)}
    return make(folder, None, seed, keywords, **(STEPS | changes))


def outcome(trainer, *resume):
    trainer.train(*resume)
    log = [
        [entry["step"], entry["epoch"], entry[key]]
        for entry in trainer.state.log_history
        for key in entry.keys() & {"loss", "eval_loss"}
    ]
    return torch.tensor(log, dtype=torch.float64), weights(trainer.model)


def assert_resumes(folder, stops, **keywords):
    expected = outcome(trainer(folder, output_dir=folder / "whole", **keywords))
    for stop in stops:
        resumed = trainer(folder, seed=1, output_dir=folder / f"from {stop}", **keywords)
        assert_identical(outcome(resumed, folder / f"whole/checkpoint-{stop}"), expected)


@pytest.mark.parametrize(
    ("keywords", "stops"),
    [
        ({}, (2, 3, 7)),
        ({"max_steps": -1, "num_train_epochs": 2}, (6,)),
        ({"save_strategy": "epoch"}, (3, 7)),
        ({"data": Passes}, (3, 4, 5, 6, 7)),
        ({"data": Passes, "save_strategy": "epoch", "gradient_accumulation_steps": 1}, (5,)),
        ({"data": shuffled_stream}, (3, 4)),
        ({"callbacks": [Cutting]}, (2, 3, 4)),
        ({"ignore_data_skip": True}, (3,)),
    ],
)
def test_every_checkpoint_goes_on_as_the_unbroken_run(keywords, stops, tmp_path):
    assert_resumes(tmp_path, stops, **keywords)


def test_the_unbroken_run_is_the_stock_trainers(tmp_path):
    args = transformers.TrainingArguments(
        **options(tmp_path / "stock", save_strategy="steps", use_cpu=True, **STEPS)
    )
    stock = transformers.Trainer(
        Model(0), args, Masking(), Passes(), ROWS[:2], callbacks=[Meddling]
    )
    expected = outcome(stock)
    torch.testing.assert_close(outcome(trainer(tmp_path, Passes)), expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("damage", ["none", "copied", "cut"])
def test_on_save_is_called_again_only_if_it_had_not_ended(damage, tmp_path):
    saves = []

    class Copying(Meddling):
        def on_save(self, args, state, *rest, **named):
            saves.append(state.global_step)
            if damage == "copied" and saves == [1, 2]:
                shutil.copytree(tmp_path / "checkpoint-2", tmp_path / "copy")
            super().on_save(*rest, **named)

    expected = outcome(trainer(tmp_path, callbacks=[Copying], max_steps=3))
    if damage == "cut":
        file = tmp_path / "checkpoint-2/after_save_0.bin"
        file.write_bytes(file.read_bytes()[:-1])
    resumed = trainer(tmp_path, callbacks=[Copying], seed=1, max_steps=3)
    source = tmp_path / ("copy" if damage == "copied" else "checkpoint-2")
    assert_identical(outcome(resumed, source), expected)
    assert saves[3:] == ([3] if damage == "none" else [2, 3])


@pytest.mark.parametrize(
    ("event", "step", "strategy"),
    [("on_step_end", 2, "steps"), ("on_step_end", 3, "steps"), ("on_epoch_end", 3, "epoch")],
)
def test_a_save_on_a_signal_leaves_nothing_out(event, step, strategy, tmp_path):
    def signalled(folder, at, seed=0):
        changes = {"enable_jit_checkpoint": True, "eval_strategy": strategy, "max_steps": 4}
        made = trainer(folder, seed=seed, output_dir=folder / str(seed), eval_steps=1, **changes)
        (jit,) = (x for x in made.callback_handler.callbacks if type(x) is JITCheckpointCallback)

        def request(_, args, state, *__, **___):
            if state.global_step == at:
                jit.jit_manager._enable_checkpoint()

        made.add_callback(type("Signal", (transformers.TrainerCallback,), {event: request}))
        return made

    expected = outcome(signalled(tmp_path, None))[1]
    stopped = signalled(tmp_path, step)
    stopped.train()
    assert stopped.state.global_step == step
    resumed = outcome(signalled(tmp_path, None, 1), tmp_path / f"0/checkpoint-{step}")
    assert_identical(resumed[1], expected)


def test_a_run_that_was_stopped_within_an_epoch_goes_on_there(tmp_path):
    class Stopping(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 4

    def run(callbacks, *resume):
        return outcome(trainer(tmp_path, Passes, callbacks, save_strategy="epoch"), *resume)[1]

    expected = run([])
    run([Stopping])
    assert_identical(run([], tmp_path / "checkpoint-4"), expected)


def test_a_checkpoint_that_lacks_an_unfinished_steps_gradients_is_refused(tmp_path):
    trainer(tmp_path, callbacks=[CuttingInAStep], save_strategy="epoch").train()
    with pytest.raises(overspill.CheckpointError, match="Set ignore_data_skip=True"):
        trainer(tmp_path).train(tmp_path / "checkpoint-1")
    for stop, skips in ((1, True), (4, False)):
        resumed = trainer(tmp_path, save_strategy="no", ignore_data_skip=skips)
        assert resumed.train(tmp_path / f"checkpoint-{stop}").global_step == 7


def test_a_checkpoint_with_no_place_goes_by_its_count_of_steps(tmp_path, monkeypatch):
    whole = trainer_loop.LoopProgress.state_to_save
    with monkeypatch.context() as patch:
        patch.setattr(
            trainer_loop.LoopProgress,
            "state_to_save",
            lambda *args: {key: x for key, x in whole(*args).items() if key != "place"},
        )
        expected = outcome(trainer(tmp_path, callbacks=[], eval_strategy="no"))
    for stop in (3, 5):
        resumed = trainer(tmp_path, callbacks=[], seed=1, eval_strategy="no", save_strategy="no")
        assert_identical(outcome(resumed, tmp_path / f"checkpoint-{stop}"), expected)


class Alike(Meddling):
    """Ranks must make the same edits."""

    def edit(self, *_, model, **__):
        model.bias.data.mul_(0.9)

    on_step_begin = on_step_end = on_epoch_end = on_epoch_begin = edit


class Ordered(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(ROWS * 2)


def rows_seen(folder, *resume, **changes):
    seen, made = [], trainer(folder, Ordered, [], max_steps=5, eval_strategy="no", **changes)
    made.data_collator = torch.utils.data.default_collate
    made.model.register_forward_pre_hook(lambda _, __, x: seen.append(x["x"]), with_kwargs=True)
    made.train(*resume)
    return seen


def resume_on_ranks(folder):
    assert_resumes(folder, (1, 2, 3), data=Passes, callbacks=[Alike], max_steps=5)
    rows_seen(folder)


@pytest.mark.slow
def test_ranks_go_on_as_the_unbroken_run(tmp_path):
    on_ranks(2, resume_on_ranks, tmp_path)
    seen = rows_seen(tmp_path, tmp_path / "checkpoint-4", per_device_train_batch_size=4)
    assert_identical(torch.cat(seen), torch.stack([row["x"] for row in (ROWS * 2)[8:16]]))
