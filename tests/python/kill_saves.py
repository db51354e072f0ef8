"""Kills a trainer at random moments of its saves, and resumes it each time.

usage: kill_saves.py FOLDER KILLS

The trainers are forks of this process, which spares each the import of PyTorch.
"""

import hashlib
import itertools
import json
import os
import random
import signal
import sys
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

from resumable import advance, batches, make_engine, state_of

folder, kills = Path(sys.argv[1]), int(sys.argv[2])
saved = folder / "saved"


def digest(engine):
    values = b"".join(value.numpy().tobytes() for value in state_of(engine).values())
    return hashlib.sha256(values).hexdigest()


def resume(seed):
    engine = make_engine(folder, memory="roomy" if seed % 3 == 2 else None, seed=seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        engine.load_checkpoint(saved)
    return engine, [str(warning.message) for warning in caught]


def train(seed, say):
    engine, notes = resume(seed)
    say(engine.global_steps, digest(engine), notes)
    stream = batches(engine.training_dataloader)
    for turn in itertools.count():
        advance(engine, 1, stream)
        step = engine.global_steps
        say("saving", step)
        tag = "same" if seed % 2 else None
        pending = engine.save_checkpoint(saved, tag, keep_last=1 + seed % 3, wait=seed % 5 > 1)
        if pending is not True:
            advance(engine, 1, stream)
            pending.result()
        say("saved", step, turn)


def start(seed):
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            train(seed, lambda *words: os.write(writing, json.dumps(words).encode() + b"\n"))
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    os.close(writing)
    return child, map(json.loads, os.fdopen(reading))


def complete_steps():
    """By the files alone: a manifest is put in place only when all else is there."""
    return [json.loads(path.read_text())["step"] for path in saved.glob("*/manifest.json")]


def main():
    chance, counts, resumed, returned = random.Random(0), Counter(), [], 0
    seconds = None
    for seed in itertools.count():
        newest = max(complete_steps(), default=0)
        child, messages = start(seed)
        step, found, notes = next(messages)
        assert step == newest >= returned, (seed, step, newest, returned)
        assert all("did not finish" in note or step == 0 for note in notes), notes
        counts["warned"] += step > 0 and bool(notes)
        resumed.append((step, found))

        last = next(messages)
        if seconds is None or counts["killed_during_a_save"] == kills:
            started = time.monotonic()
            returned = next(messages)[1]
            seconds = time.monotonic() - started
        else:
            time.sleep(chance.uniform(0, seconds))
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        if counts["killed_during_a_save"] == kills:
            break
        for last in messages:
            returned = last[1] if last[0] == "saved" else returned
        if last[0] == "saving" and last[1] > returned:
            counts["killed_during_a_save"] += 1
            counts["took_the_new" if last[1] in complete_steps() else "took_the_earlier"] += 1
            seconds *= 1.03  # with the line below, this follows the length of a save
        else:
            seconds *= 0.8

    engine, _ = resume(0)
    engine.save_checkpoint(saved, "last", keep_last=1)
    for tag in set(os.listdir(saved)) - {"latest"}:  # nothing else is left
        parts = sorted(name.split("-")[0] for name in os.listdir(saved / tag))
        assert parts == ["frozen", "manifest.json", "optimizer", "state", "weights"], (tag, parts)
        engine.load_checkpoint(saved, tag)

    unbroken = make_engine(folder)
    stream = batches(unbroken.training_dataloader)
    for step, found in resumed:
        advance(unbroken, step - unbroken.global_steps, stream)
        assert digest(unbroken) == found, step
    print(json.dumps(counts))


main()
