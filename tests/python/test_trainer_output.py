"""A Trainer that could not save is refused before its first step."""

import os
import shutil

import odd_folders
import pytest
import ranks_support
from hf_support import assert_saved_whole, checkpoints_in, our_trainer, reset_accelerate
from support import tiny

from overspill import ConfigError
from overspill.hf.trainer_output import OutputCheck

SAVING = {"save_strategy": "steps", "save_steps": 1, "max_steps": 1}


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    reset_accelerate()


def trainer_in(folder, **changes):
    trainer = our_trainer(folder, tiny("llama"), **SAVING | changes)
    assert any(isinstance(each, OutputCheck) for each in trainer.callback_handler.callbacks)
    return trainer


def assert_refused(trainer, message):
    with pytest.raises(ConfigError, match=message):
        trainer.train()
    assert trainer.state.global_step == 0


def test_a_parent_that_cannot_be_listed_and_no_renaming_of_folders(tmp_path, monkeypatch):
    trainer = trainer_in(tmp_path)
    odd_folders.without_renaming(monkeypatch, os.path.isdir)
    with odd_folders.unlistable(tmp_path):
        trainer.train()
        assert (
            os.listdir(tmp_path / "ours") == checkpoints_in(tmp_path / "ours") == ["checkpoint-1"]
        )
        trainer.save_model()
    assert_saved_whole(tmp_path / "ours", trainer.model)


def test_what_would_fail_the_save_is_refused(tmp_path, monkeypatch):
    trainer = trainer_in(tmp_path)
    with monkeypatch.context() as patch:
        odd_folders.without_renaming(patch)
        assert_refused(trainer, "rename a file. Give output_dir a folder")
    with monkeypatch.context() as patch:
        nearly_full = shutil.disk_usage(tmp_path)._replace(free=4096)
        patch.setattr("overspill.files.shutil.disk_usage", lambda path: nearly_full)
        assert_refused(trainer, "A checkpoint needs over .* Free some space")
    trainer.model.generation_config.temperature = 0.5  # without do_sample
    assert_refused(trainer, "(?s)would refuse to save this model.*temperature")
    assert not os.listdir(tmp_path / "ours")


def in_folders_that_only_look_alike(folder):
    own = folder / str(ranks_support.rank())
    own.mkdir()
    os.chdir(own)
    # Each rank finds another folder at this path, as on hosts that share no file system.
    assert_refused(trainer_in(folder, output_dir="/proc/self/cwd/out"), "a trial failed.*share")


def test_ranks_that_share_no_folder_are_refused(tmp_path):
    ranks_support.on_ranks(2, in_folders_that_only_look_alike, tmp_path)
    assert not list(tmp_path.glob("*/out/*"))
