"""Connects a job to its other ranks, and disconnects it when the process ends."""

from __future__ import annotations

import atexit
import ctypes
import datetime
import logging
import multiprocessing.util
import os
import secrets
import sys
import threading
import time
from typing import Any

import torch
import torch.distributed as dist

from overspill import _native
from overspill.base.messages import first_line
from overspill.core import torch_internals
from overspill.core.device import Device
from overspill.core.ranks.exchange import Exchange
from overspill.core.ranks.group import ConnectedGroup
from overspill.core.ranks.interface import DEFAULT_TIMEOUT_SECONDS, Group, Sharding
from overspill.core.ranks.job import Job, rank, world_size

_QUIET_SECONDS = 15
_ALL_AT_ONCE = "Load the model on all ranks at once, and not on one first, behind a barrier."
_STILL_WAITING = f"Rank %d is waiting for the other ranks to page a model too. {_ALL_AT_ONCE}"
_log = logging.getLogger("overspill")
GROUP_NAME = "overspill"  # of the process group for all but the script's own collectives


def join(job: Job, device: Device, timeout_seconds: float | None = None) -> None:
    """Every rank must call it. The first call sets the device and the timeout."""
    if world_size() == 1:
        return
    if job.group.size == 1:
        _connect(job, device, timeout_seconds)
        atexit.register(_leave, job)
        # The children of multiprocessing skip atexit.
        multiprocessing.util.Finalize(None, _leave, [job], exitpriority=0)
    if (own := job.exchange.device) is not device:
        raise _native.ConfigError(
            f"The ranks have begun on {own.torch_device}, and this model is to be on "
            f"{device.torch_device}. Give every model the same `device`."
        )


def _connect(job: Job, device: Device, timeout_seconds: float | None) -> None:
    timeout = datetime.timedelta(seconds=max(timeout_seconds or DEFAULT_TIMEOUT_SECONDS, 60))
    reminder = threading.Timer(_QUIET_SECONDS, _log.warning, [_STILL_WAITING, rank()])
    reminder.daemon = True
    reminder.start()
    try:
        if not dist.is_initialized():
            start_default_group(device, timeout)
        store = torch_internals.default_store()
        _call_the_roll(store, timeout_seconds or DEFAULT_TIMEOUT_SECONDS)
        process_group = dist.new_group(
            backend=device.backend, timeout=timeout, group_desc=GROUP_NAME
        )
        # A store can outlive a restart, with the addresses of processes that are gone.
        nonce = torch.tensor([secrets.randbits(62)], device=device.torch_device)
        dist.broadcast(nonce, 0, group=process_group)
        # Not one of PyTorch's groups, so that messages outlast destroy_process_group().
        gloo = dist.ProcessGroupGloo(
            dist.PrefixStore(f"overspill/{nonce.item()}", store), rank(), world_size(), timeout
        )
    except _native.RankError:
        raise
    except (ValueError, RuntimeError) as error:
        raise _native.ConfigError(
            f"Cannot join the other ranks (WORLD_SIZE is {world_size()}): {first_line(error)}. "
            "Start the script with torchrun or `overspill launch`, and page the model on every "
            "rank. Between hosts, GLOO_SOCKET_IFNAME may have to name the network interface."
        ) from error
    finally:
        reminder.cancel()
    # The groups' destructors would wait for a frozen rank, and gloo has no call that prevents it.
    for each in (gloo, process_group):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(each))

    group = ConnectedGroup(gloo, process_group, timeout_seconds, job.check_engines)
    if device.backend == "nccl":  # NCCL's kernels would wait for a dead rank, and the host for them
        group.on_failure = process_group.abort
    exchange = Exchange(group, device, process_group)
    machines = group.all_gather(_machine())
    job.host_ranks = [rank for rank, name in enumerate(machines) if name == machines[group.rank]]
    job.group, job.sharding = group, exchange


def _call_the_roll(store: Any, timeout_seconds: float) -> None:
    """Waits for all ranks to come. PyTorch's own wait would name no rank, and hear no Ctrl-C."""
    keys = [f"overspill/present/{number}" for number in range(world_size())]
    store.set(keys[rank()], "")
    deadline, pause_seconds = time.monotonic() + timeout_seconds, 0.005
    while not store.check(keys):
        if time.monotonic() > deadline:
            missing = [number for number, key in enumerate(keys) if not store.check([key])]
            raise _native.RankError(
                f"Rank {rank()} has waited {timeout_seconds:g} s for {_native.name_ranks(missing)} "
                f"to page a model too. {_ALL_AT_ONCE}"
            )
        time.sleep(pause_seconds := min(2 * pause_seconds, 0.5))


def start_default_group(device: Device, timeout: datetime.timedelta) -> None:
    store, own_rank, size = next(dist.rendezvous("env://", timeout=timeout))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    dist.init_process_group(
        "gloo" if device.backend == "gloo" else f"cpu:gloo,cuda:{device.backend}",
        store=dist.PrefixStore(f"overspill/attempt{attempt}", store) if _one_agent() else store,
        rank=own_rank,
        world_size=size,
        timeout=timeout,
    )


def _one_agent() -> bool:
    """Whether torchrun has one agent. Several agents may count their restarts differently."""
    return os.environ.get("GROUP_WORLD_SIZE") == "1"


def _machine() -> str:
    """Containers and network namespaces on one kernel are told apart by their launchers."""
    return f"{os.uname().nodename}/{os.environ.get('GROUP_RANK', '')}"


def _leave(job: Job) -> None:
    group = job.group
    if not isinstance(group, ConnectedGroup):  # a forked child, or the second of the two calls
        return
    job.group, job.sharding = Group(), Sharding()
    error = getattr(sys, "last_value", None) or sys.exc_info()[1]
    if error is not None and not isinstance(error, SystemExit):
        group.fail_with(error)
    try:
        group.leave()
    except (_native.RankError, KeyboardInterrupt):
        _native.fail_at_exit()  # the reason has been logged
