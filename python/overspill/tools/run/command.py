"""The entry point: the flags, the command's environment, its signals and its exit status."""

from __future__ import annotations

import argparse
import os
import resource
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from overspill._native import ConfigError, Error
from overspill.base import commands
from overspill.config import RUN_CONFIG_VARIABLE, load_config
from overspill.tools.launch.processes import following_parent
from overspill.tools.launch.script import installed
from overspill.tools.run.patches import TRAINED_VARIABLE

_CANNOT_START, _NOT_FOUND = 126, 127  # as in a shell
_PASSED_ON = {
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGUSR1, signal.SIGUSR2),
}
_FROM_TERMINAL = 0x80  # SI_KERNEL
_TRAINED = "The command has trained through Overspill."
_NEVER_TRAINED = "No process of the command on this host took a training step through Overspill."
_CHECKS = (
    " If it should have, check that Overspill is installed in the Python that it uses, that it "
    "keeps PYTHONPATH, and that it trains with DeepSpeed, transformers' Trainer or Accelerate."
)


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = commands.Parser(
        prog="overspill run",
        usage="%(prog)s [--memory SIZE] [--path DIR]... [--config FILE] -- COMMAND...",
        description="Run a program that was written for DeepSpeed on Overspill, unchanged.",
        epilog="Example: overspill run --memory 8GiB -- llamafactory-cli train job.yaml",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--memory", metavar="SIZE", help="the RAM for weights, gradients and optimizer state")
    folder: dict[str, Any] = {"metavar": "DIR", "type": commands.path, "action": "append"}
    add("--path", **folder, help="a folder for the rest; give one for each drive")
    add("--config", metavar="FILE", help="a config, whose keys replace those of the program's own")
    add("command", nargs=argparse.REMAINDER, help="the program and its arguments")
    options = parser.parse_args(arguments)
    if options.command[:1] == ["--"]:
        del options.command[0]
    if not options.command:
        parser.error("Give a command to run, after --")
    return options


def _config_text(options: argparse.Namespace) -> str:
    """With absolute paths, since the command may change its folder."""
    for path in (each for each in options.path or () if not each.is_dir()):
        raise ConfigError(f"--path {path} is not a folder. Make it, or name another.")
    config = load_config(options.config)
    paths = options.path or (config.paths if config.written("overspill.paths") else [])
    section = {"memory": options.memory, "paths": [os.path.abspath(x) for x in paths] or None}
    try:
        return load_config(config, overrides={"overspill": section}).to_json()
    except ConfigError as error:
        raise ConfigError(str(error).replace("overspill.memory", "--memory")) from None


def _environment(config_text: str, folder: Path) -> dict[str, str]:
    if (launcher := installed("overspill-launch")) is None:
        raise Error("overspill-launch is missing. Install Overspill again.")
    (programs := folder / "bin").mkdir()
    for name in ("deepspeed", "ds"):
        (programs / name).symlink_to(launcher)
    site = [str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH")]
    return {
        **os.environ,
        "PATH": os.pathsep.join([str(programs), *os.get_exec_path()]),
        "PYTHONPATH": os.pathsep.join(filter(None, site)),
        RUN_CONFIG_VARIABLE: config_text,
        TRAINED_VARIABLE: str(folder / "trained"),
    }


def _run(words: list[str], environment: dict[str, str]) -> int:
    """The command stays in this process's group, so a terminal's signals reach it by themselves."""
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, the exit status is lost
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    follow_parent = following_parent(signal.SIGTERM)

    def begin() -> None:
        follow_parent()
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    child = subprocess.Popen(words, env=environment, close_fds=False, preexec_fn=begin)
    while child.poll() is None:
        received = signal.sigwaitinfo(awaited)
        is_hangup = received.si_signo == signal.SIGHUP  # goes to a session's leader alone
        if received.si_signo in _PASSED_ON and (received.si_code != _FROM_TERMINAL or is_hangup):
            child.send_signal(received.si_signo)
    return child.returncode


def _die_of(number: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the command's core is the one to keep
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)


def _say(text: str) -> None:
    print(f"overspill run: {text}", file=sys.stderr, flush=True)


def main() -> int:
    try:
        options = _parse(sys.argv[1:])
        config_text = _config_text(options)
        with tempfile.TemporaryDirectory(prefix="overspill-run-") as folder:
            environment = _environment(config_text, Path(folder))
            try:
                status = _run(options.command, environment)
            except OSError as error:
                name = options.command[0]
                _say(f"error: Cannot start {name}: {error.strerror}. Check its name and PATH.")
                return _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_START
            if not os.path.exists(environment[TRAINED_VARIABLE]):
                _say(_NEVER_TRAINED + ("" if status else _CHECKS))  # a failure has its own cause
            elif status == 0:
                _say(_TRAINED)
    except (Error, OSError) as error:
        _say(f"error: {error}")
        return commands.BAD_INPUT if isinstance(error, ConfigError) else commands.FAILED
    if status < 0:
        _die_of(-status)
    return status
