"""Checkpoints against damage, kills, full disks and one another."""

import json
import logging
import os
import shutil
import subprocess
import sys
import textwrap
import warnings
from pathlib import Path

import pytest
import support
import torch
from resumable import advance, flip_bit, held, make_engine, state_of
from support import assert_identical

import overspill
from overspill import CheckpointError
from overspill.core.checkpoint import tensors

HERE = Path(__file__).parent
PRELUDE = f"""
    import sys
    sys.path.insert(0, {str(HERE)!r})
    import overspill, torch
    from pathlib import Path
    from resumable import *
    folder = Path(sys.argv[1])
"""


@pytest.fixture
def saved(tmp_path):
    return tmp_path / "saved"


@pytest.fixture
def engine(tmp_path):
    engine = make_engine(tmp_path)
    advance(engine, 1)
    return engine


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def save_steps(engine, folder, count, **options):
    states = []
    for _ in range(count):
        advance(engine, 1)
        engine.save_checkpoint(folder, **options)
        states.append(state_of(engine))
    return states


HARM = {
    "flipped": flip_bit,
    "truncated": lambda path: os.truncate(path, path.stat().st_size - 1),
    "emptied": lambda path: os.truncate(path, 0),
    "missing": Path.unlink,
}


@pytest.mark.parametrize("harm", HARM)
def test_damage_is_named_and_an_older_checkpoint_is_taken_only_with_a_warning(harm, engine, saved):
    older, _ = save_steps(engine, saved, 2)
    newest = saved / "global_step3"
    assert len(names(newest)) == 5
    for path in list(newest.iterdir()):
        original = path.read_bytes()
        path.unlink()  # it may be linked to the older one
        path.write_bytes(original)
        HARM[harm](path)
        advance(engine, 1)
        before = state_of(engine)
        for arguments in ((saved, "global_step3"), (newest,)):
            with pytest.raises(CheckpointError, match=str(path)):
                engine.load_checkpoint(*arguments)
        assert_identical(state_of(engine), before)
        with pytest.warns(UserWarning, match=f"{path}.*the older global_step2 instead"):
            assert engine.load_checkpoint(saved)[0] == str(saved / "global_step2")
        assert_identical(state_of(engine), older)
        path.write_bytes(original)

    HARM[harm](path)
    shutil.rmtree(saved / "global_step2")
    with pytest.raises(CheckpointError, match=str(path)):
        engine.load_checkpoint(saved)


def test_latest_as_people_edit_it(engine, saved):
    save_steps(engine, saved, 2)
    assert (saved / "latest").read_text() == "global_step3"
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (saved / "latest").write_bytes("\r\n global_step2 \r\n\r\n".encode(encoding))
        with pytest.warns(UserWarning, match="global_step2.*older than global_step3"):
            assert engine.load_checkpoint(saved)[0].endswith("global_step2")
    for text in ("", "../saved/global_step2", "gone", "x" * 9999, None):
        (saved / "latest").unlink() if text is None else (saved / "latest").write_text(text)
        with pytest.warns(UserWarning, match="saved/latest.*Taking global_step3 instead"):
            assert engine.load_checkpoint(saved)[0].endswith("global_step3")


def test_with_nothing_saved_loading_warns_and_a_named_tag_raises(engine, saved):
    with pytest.warns(UserWarning, match="nothing was loaded"):
        assert engine.load_checkpoint(saved) == (None, None)
    engine.save_checkpoint(saved, "best", save_latest=False)
    with pytest.warns(UserWarning, match="nothing was loaded.*best"):
        assert engine.load_checkpoint(saved) == (None, None)
    with pytest.raises(CheckpointError, match="no checkpoint .*saved/worst"):
        engine.load_checkpoint(saved, "worst")
    with pytest.raises(CheckpointError, match="checkpoint import"):
        engine.load_checkpoint(HERE.parent / "data/deepspeed/fp32_two_ranks")


@pytest.mark.parametrize("interrupt", [False, True])
def test_after_a_load_fails_half_way_the_model_refuses_until_one_succeeds(
    interrupt, engine, saved, monkeypatch
):
    (state,) = save_steps(engine, saved, 1, exclude_frozen_parameters=interrupt)
    advance(engine, 1)
    file = next(saved.glob("*/optimizer*"))
    load = tensors.Reader.load

    def load_as_the_drive_fails(reader, name, target):
        if name == "model/wide.weight":
            if interrupt:
                raise KeyboardInterrupt
            flip_bit(file)
        load(reader, name, target)

    with monkeypatch.context() as patch:
        patch.setattr(tensors.Reader, "load", load_as_the_drive_fails)
        with pytest.raises(KeyboardInterrupt if interrupt else CheckpointError):
            engine.load_checkpoint(saved)
    for use in (
        lambda: advance(engine, 1),
        lambda: engine.module.wide.weight.sum(),
        lambda: engine.save_checkpoint(saved),
        lambda: engine.save_16bit_model(saved),
        lambda: torch.save(engine.module.state_dict(), saved / "state.pt"),
    ):
        with pytest.raises(CheckpointError, match="failed half way"):
            use()
    if not interrupt:
        flip_bit(file)
    engine.load_checkpoint(saved)
    assert_identical(state_of(engine), state)
    advance(engine, 1)


def test_damaged_scratch_is_never_saved(engine, saved, tmp_path):
    save_steps(engine, saved, 1)
    support.settled_stats(engine.module)
    links = [link for link in Path("/proc/self/fd").iterdir() if link.is_symlink()]
    with next(link for link in links if link.readlink().parent == tmp_path).open("r+b") as scratch:
        scratch.write(b"\1" * os.fstat(scratch.fileno()).st_size)
        os.fsync(scratch.fileno())
    with pytest.raises(overspill.StorageError, match="checksum"):
        engine.save_checkpoint(saved, "spoilt")
    assert names(saved) == ["global_step2", "latest"]


def test_keep_last_and_a_reused_tag_remove_only_their_own_files(engine, saved):
    engine.save_checkpoint(saved, "best", save_latest=False)
    save_steps(engine, saved, 1)
    (saved / "global_step2/notes.txt").write_text("mine")
    save_steps(engine, saved, 3, keep_last=2)
    assert names(saved) == ["best", "global_step2", "global_step4", "global_step5", "latest"]
    assert names(saved / "global_step2") == ["notes.txt"]

    *_, state = save_steps(engine, saved, 2, tag="global_step4")
    assert len(names(saved / "global_step4")) == 5
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        engine.load_checkpoint(saved)
    assert_identical(state_of(engine), state)

    (saved / "global_step2/manifest.json").write_text('{"mine": 1}')
    with pytest.raises(CheckpointError, match="not the manifest of an Overspill checkpoint"):
        engine.save_checkpoint(saved, "global_step2")


def test_frozen_weights_are_linked_while_they_are_unchanged_and_whole(
    engine, saved, tmp_path, caplog
):
    def inode_of_next(engine):
        save_steps(engine, saved, 1)
        return next(saved.glob(f"global_step{engine.global_steps}/frozen*")).stat().st_ino

    first = inode_of_next(engine)
    resumed = make_engine(tmp_path, memory="roomy", seed=1)
    resumed.load_checkpoint(saved)
    assert inode_of_next(resumed) == first
    resumed.module.frozen.bias.data[7] += 1
    second = inode_of_next(resumed)
    assert second != first
    flip_bit(next(saved.glob("global_step4/frozen*")))
    assert inode_of_next(resumed) != second
    assert "is damaged, so the frozen weights in it are written again" in caplog.text

    (saved / "global_step3").rename(tmp_path / "alone")
    shutil.rmtree(saved)
    assert engine.load_checkpoint(tmp_path / "alone")[0] == str(tmp_path / "alone")


@pytest.mark.parametrize("memory", [None, "roomy"])
def test_training_goes_on_and_a_background_save_holds_its_own_step(memory, saved, tmp_path):
    engine = make_engine(tmp_path, "bf16", memory)
    twin = make_engine(tmp_path, "bf16", memory)
    advance(twin, 2)
    make_engine(tmp_path)  # for its seeding
    advance(engine, 2)
    client_state = {"seen": torch.zeros(3)}
    with held(saved):
        pending = engine.save_checkpoint(saved, client_state=client_state, wait=False)
        client_state["seen"] += 1
        engine.module.frozen.weight.data.zero_()
        advance(engine, 3)
        assert not pending.done()
    assert pending.result() == str(saved / "global_step2")
    assert engine.load_checkpoint(saved)[1]["seen"].sum() == 0
    assert_identical(state_of(engine), state_of(twin))


def test_a_background_failure_reaches_the_caller(engine, saved, tmp_path, caplog):
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match="was not saved.*Not a directory"):
        engine.save_checkpoint(tmp_path / "file/saved", wait=False).result()
    assert engine.save_checkpoint(saved) is True

    engine.save_checkpoint(tmp_path / "file/saved", wait=False)  # and nobody looks
    advance(engine, 1)
    with pytest.raises(CheckpointError, match="step2 is saved, but the background save before it"):
        engine.save_checkpoint(saved, wait=False)
    assert engine.save_checkpoint(saved, wait=False).result() == str(saved / "global_step2")
    assert [record.levelno for record in caplog.records].count(logging.ERROR) == 2


@pytest.mark.parametrize("place", ["saved", "file/saved"])
def test_a_save_is_finished_at_exit_and_its_failure_is_the_exit_status(place, engine, tmp_path):
    script = f"""
    import threading, time
    engine = make_engine(folder)
    advance(engine, 2)
    lock = held(folder / "saved")
    lock.__enter__()
    engine.save_checkpoint(folder / {place!r}, wait=False)
    def let_go():
        threading.main_thread().join()
        lock.__exit__(None, None, None)
    threading.Thread(target=let_go, daemon=True).start()
    del engine
    """
    (tmp_path / "file").touch()
    command = [sys.executable, "-c", textwrap.dedent(PRELUDE + script), tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    if place == "saved":
        assert result.returncode == 0, result.stderr
        assert engine.load_checkpoint(tmp_path / "saved")[0].endswith("global_step2")
    else:
        assert result.returncode == 1 and "error: A background save failed" in result.stderr


def test_a_really_full_disk(tmp_path):
    """The scratch files and the checkpoints share a file system of 16 MiB."""
    script = """
    import logging, os, threading, pytest
    from support import assert_identical
    saved = folder / "saved"
    engine, twin = make_engine(folder), make_engine(folder.parent)
    advance(twin, 5)
    seed_all(0)
    stream = batches(engine.training_dataloader)
    advance(engine, 1, stream)
    engine.save_checkpoint(saved, "one")
    state, files = state_of(engine), sorted(saved.rglob("*"))
    advance(engine, 1, stream)

    filler = os.open(folder / "filler", os.O_WRONLY | os.O_CREAT)
    for spare in (1 << 20, 8192, 4096, 0):
        size = os.fstat(filler).st_size + os.statvfs(folder).f_bavail * 4096 - spare
        os.posix_fallocate(filler, 0, size)
        for tag, wait in (("one", True), ("two", False)):
            with pytest.raises(overspill.CheckpointError, match="No space left.*Free some space"):
                engine.save_checkpoint(saved, tag, wait=wait).result()
            assert sorted(saved.rglob("*")) == files
    advance(engine, 1, stream)

    # With no room for a second version, a step waits for the save, and says so.
    lock = held(folder.parent / "elsewhere")
    lock.__enter__()
    class LetGo(logging.Handler):
        def emit(self, record):
            print(record.getMessage())
            lock.__exit__(None, None, None)
    logging.getLogger("overspill").addHandler(LetGo())
    pending = engine.save_checkpoint(folder.parent / "elsewhere", wait=False)
    advance(engine, 2, stream)
    assert pending.result().endswith("global_step3")
    assert_identical(state_of(engine), state_of(twin))

    engine.load_checkpoint(saved)
    assert_identical(state_of(engine), state)
    os.ftruncate(filler, 0)
    assert engine.save_checkpoint(saved, "two")
    """
    (small := tmp_path / "small").mkdir()
    mount = 'mount -t tmpfs -o size=16m none "$0" && exec "$@"'
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, small]
    if not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode != 0:
        pytest.skip("this user may not mount a small file system in a namespace of its own")
    command = [*private, sys.executable, "-c", textwrap.dedent(PRELUDE + script), small]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Training waits for the save") == 1


@pytest.mark.parametrize("kills", [15, pytest.param(100, marks=pytest.mark.slow)])
def test_kill_9_at_random_moments_of_real_saves(kills, tmp_path):
    command = [sys.executable, HERE / "kill_saves.py", tmp_path, str(kills)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    counts = json.loads(result.stdout)
    print(counts)
    assert counts["killed_during_a_save"] == kills
    assert counts["took_the_earlier"] > 0 and counts["warned"] > 0


def test_keep_last_leaves_links_and_copies_alone(engine, saved, tmp_path):
    engine.save_checkpoint(tmp_path / "archive", "base")
    engine.save_checkpoint(saved, "last")
    (saved / "best").symlink_to("last")
    (saved / "base").symlink_to(tmp_path / "archive/base")
    shutil.copytree(saved / "last", saved / "copy")
    save_steps(engine, saved, 2, tag="last", keep_last=1)
    with pytest.raises(CheckpointError, match="saved/base is a link"):
        engine.save_checkpoint(saved, "base")
    for tag, step in {"last": 3, "best": 3, "base": 1, "copy": 1}.items():
        engine.load_checkpoint(saved, tag)
        assert engine.global_steps == step


def test_keep_last_prefers_the_checkpoint_that_was_resumed_to_a_damaged_one(engine, saved):
    save_steps(engine, saved, 2)
    flip_bit(next(saved.glob("global_step3/weights*")))
    with pytest.warns(UserWarning, match="the older global_step2"):
        engine.load_checkpoint(saved)
    advance(engine, 2)
    engine.save_checkpoint(saved, keep_last=2)
    assert names(saved) == ["global_step2", "global_step4", "latest"]


def test_saves_of_an_optimizer_that_counts_no_steps_get_tags_of_their_own(saved):
    model = torch.nn.Linear(2, 2)
    for _ in range(3):
        overspill.save_checkpoint(saved, model, torch.optim.SGD(model.parameters()), keep_last=2)
    assert names(saved) == ["latest", "save2", "save3"]


def test_a_save_from_a_signal_handler_is_whole_or_refused(engine, saved):
    outcomes = []

    def save(*_):
        try:
            outcomes.append(engine.save_checkpoint(saved, len(outcomes)))
        except CheckpointError as error:
            outcomes.append(str(error))

    before = state_of(engine)
    with (
        engine.module.gain.register_post_accumulate_grad_hook(save),
        engine.optimizer.register_step_post_hook(save),
    ):
        advance(engine, 1)
    with engine.module.register_state_dict_pre_hook(save):
        engine.save_checkpoint(saved, "outer")
    assert outcomes[0] is True
    assert "step is half done" in outcomes[1] and "being saved or loaded already" in outcomes[2]
    engine.load_checkpoint(saved, 0)
    assert engine.module.gain.grad is None
    assert_identical(state_of(engine)["wide.weight exp_avg"], before["wide.weight exp_avg"])


def test_an_interrupted_step_is_not_saved(saved, tmp_path, monkeypatch):
    model = overspill.spill(support.mlp(), support.roomy(tmp_path))
    optimizer = overspill.AdamW(model.parameters())
    overspill.save_checkpoint(saved, model, optimizer)

    def interrupt(target, _):
        if target is model[2].weight:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("overspill.core.optim.master_holders.follow_edits", interrupt)
        with pytest.raises(KeyboardInterrupt):
            support.train(model, optimizer, support.mlp_loss)
    with pytest.raises(CheckpointError, match="step is half done"):
        overspill.save_checkpoint(saved, model, optimizer)
    overspill.load_checkpoint(saved, model, optimizer)
    assert overspill.save_checkpoint(saved, model, optimizer)


def test_keep_last_spares_a_named_checkpoint_and_a_run_that_was_not_resumed(
    engine, saved, tmp_path
):
    engine.save_checkpoint(saved, "best")
    save_steps(engine, saved, 9, keep_last=1)
    fresh = make_engine(tmp_path)
    with pytest.raises(CheckpointError, match="no checkpoint .*global_step100"):
        fresh.load_checkpoint(saved / "global_step100")
    save_steps(fresh, saved, 2, keep_last=1)
    assert names(saved) == ["best", "global_step10", "global_step2", "latest"]
    fresh.save_checkpoint(saved, "final", keep_last=1)
    assert "best" not in names(saved)


def test_a_wrong_folder_is_named(engine, tmp_path):
    engine.save_checkpoint(tmp_path / "out/checkpoints", "one")
    with pytest.raises(CheckpointError, match="checkpoints are in .*out/checkpoints"):
        engine.load_checkpoint(tmp_path / "out")
    with pytest.raises(CheckpointError, match="is a checkpoint itself"):
        engine.save_checkpoint(tmp_path / "out/checkpoints/one")
    theirs = shutil.copytree(HERE.parent / "data/deepspeed/fp32_two_ranks", tmp_path / "theirs")
    with pytest.raises(CheckpointError, match="holds a checkpoint of DeepSpeed's"):
        engine.save_checkpoint(theirs, "global_step4")


def test_ctrl_c_at_any_moment_of_a_save_or_load_loses_nothing(tmp_path):
    script = """
    import os, signal, time
    from support import assert_identical
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    engine, saved = make_engine(folder), folder / "saved"
    advance(engine, 2)
    started = time.monotonic()
    engine.save_checkpoint(saved, "one")
    seconds, state = time.monotonic() - started, state_of(engine)
    for attempt in range(1, 25):
        for action in (engine.save_checkpoint, engine.load_checkpoint):
            try:
                signal.setitimer(signal.ITIMER_REAL, seconds * attempt / 24)
                action(saved, "one")
                time.sleep(2)
            except KeyboardInterrupt:
                pass
        assert len(os.listdir(saved)) == 2 and len(os.listdir(saved / "one")) == 5
        engine.load_checkpoint(saved)
        assert_identical(state_of(engine), state)
    """
    support.run_python(PRELUDE + script, tmp_path)
