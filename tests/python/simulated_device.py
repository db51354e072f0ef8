"""A stand-in for a GPU, on the CPU's memory and a simulated clock.

Operators run at once, but a copy happens only when something has waited for it, and its target is
poison until then. So is a buffer that has been freed. Besides, every access is checked to be
ordered by events after those that it conflicts with.
"""

import contextlib
import ctypes
import random
from collections import Counter
from unittest import mock

import torch

from overspill import _core, store
from overspill.device import Device
from overspill.stage.room import Room
from overspill.stage.stage import Stage

ERRATIC = (0.1, 1, 1, 3, 30)
_POISON = 0xFF  # NaN in every floating-point type
_BYTES_PER_SECOND = 1e9
_LAUNCH_SECONDS = 1e-6


class Race(AssertionError):
    pass


class Work:
    """An item of a queue, and the event of its end."""

    def __init__(self, device, queue, after, seconds, action=None):
        self.device, self.queue, self.action = device, queue, action
        self.after = [*after, *filter(None, [device.last.get(queue)])]
        self.seen = Counter(device.host_has_seen)  # how far each queue has surely come
        for earlier in self.after:
            self.seen |= earlier.seen
        self.seen[queue] += 1
        self.end = max([device.now, *(earlier.end for earlier in self.after)]) + seconds
        self.is_done = False
        device.last[queue] = self
        device.busy_seconds[queue] += seconds

    def happen(self):
        stack = [self]
        while stack:
            waiting = [earlier for earlier in stack[-1].after if not earlier.is_done]
            if waiting:
                stack.append(self.device.random.choice(waiting))
                continue
            work = stack.pop()
            if work.action is not None:
                work.action()
            work.is_done, work.action, work.after = True, None, []
        self.device.poison_what_is_due()

    def query(self):
        if self.end <= self.device.now:
            self.synchronize()
        return self.end <= self.device.now

    def synchronize(self):
        device = self.device
        device.host_waits += self.end > device.now
        device.now = max(device.now, self.end)
        device.host_has_seen |= self.seen
        self.happen()


class SimulatedDevice(Device):
    """An operator takes as long as the copy of its paged operands should. A copy takes that times
    one of `slowness`, at random."""

    torch_device = torch.device("cpu")
    backend = "gloo"

    def __init__(self, seed=0, slowness=ERRATIC):
        self.random, self.slowness = random.Random(seed), slowness
        self.now = 0.0  # the host's
        self.last, self.host_has_seen, self.busy_seconds = {}, Counter(), Counter()
        self.host_waits = self.unpinned_copies = 0
        self.pinned = {}
        self._allocations, self._accesses, self._poisonings = [], [], []

    def finish(self):
        for work in list(self.last.values()):
            work.synchronize()
        return self.now

    def free_bytes(self):
        return 1 << 30

    def allocate(self, size_bytes):
        self._allocations.append(super().allocate(size_bytes).fill_(_POISON))
        return self._allocations[-1]

    def pin(self, address, size_bytes):
        self.pinned[address] = size_bytes
        return lambda: self.pinned.pop(address)

    def mark(self):
        return Work(self, "compute", [], 0)

    def wait(self, event):
        Work(self, "compute", [event], 0).happen()

    def upload(self, target, host, after):
        to, source, size_bytes = target.data_ptr(), host.data_ptr(), len(host)
        if not self._is_pinned(host):  # CUDA then takes the bytes before it returns
            self._allocations.append(host := host.clone())
            source = host.data_ptr()
        work = self._copy("upload", after, to, source, size_bytes)
        self._access(work, to, size_bytes, writes=True)
        return work

    def download(self, host, source, after):
        assert self._is_pinned(host)
        to, size_bytes = host.data_ptr(), len(host)
        work = self._copy("download", after, to, source.data_ptr(), size_bytes)
        self._access(work, source.data_ptr(), size_bytes, writes=False)
        if all(earlier.is_done for earlier in after):  # else an upload may have yet to read it
            ctypes.memset(to, _POISON, size_bytes)
        return work

    def exchange(self, issue, buffers, after):
        work = Work(self, "exchange", after, self._seconds(sum(each.nbytes for each in buffers)))
        for address, size_bytes in {
            (each.data_ptr(), each.nbytes) for each in buffers if each.nbytes
        }:
            self._access(work, address, size_bytes, writes=True)
        work.happen()
        issue().wait()
        return work

    def compute(self, leases):
        self.now += _LAUNCH_SECONDS
        seconds = sum(lease.end - lease.begin for lease in leases) / _BYTES_PER_SECOND
        work = Work(self, "compute", [], seconds)
        for lease in leases:
            writes = lease.mode is not _core.AccessMode.READ
            self._access(work, lease.memory.data_ptr(), lease.memory.nbytes(), writes=writes)
        work.happen()

    def poison(self, buffer):
        """As soon as what the buffer says that it waits for has happened."""
        address, size_bytes = buffer.memory.data_ptr(), buffer.memory.nbytes()
        self.last.pop("poison", None)
        after = [*buffer.accesses, *self._take_poisonings(address, size_bytes)]
        Work(self, "poison", after, 0, lambda: ctypes.memset(address, _POISON, size_bytes))
        self._poisonings.append((address, address + size_bytes, self.last.pop("poison")))
        self.poison_what_is_due()

    def poison_what_is_due(self):
        for _, _, work in self._poisonings:
            if not work.is_done and all(earlier.is_done for earlier in work.after):
                work.happen()

    def _seconds(self, size_bytes):
        return self.random.choice(self.slowness) * size_bytes / _BYTES_PER_SECOND

    def _is_pinned(self, host):
        begin, end = host.data_ptr(), host.data_ptr() + len(host)
        pinned = any(at <= begin and end <= at + size for at, size in self.pinned.items())
        self.unpinned_copies += not pinned
        return pinned

    def _copy(self, queue, after, to, source, size_bytes):
        """By address, so that it keeps no lease and no buffer alive."""
        self.now += _LAUNCH_SECONDS
        seconds = self._seconds(size_bytes)
        return Work(self, queue, after, seconds, lambda: ctypes.memmove(to, source, size_bytes))

    def _take_poisonings(self, address, size_bytes):
        self._poisonings = [each for each in self._poisonings if not each[2].is_done]
        end = address + size_bytes
        return [work for first, last, work in self._poisonings if first < end and address < last]

    def _access(self, work, address, size_bytes, *, writes):
        end, kept = address + size_bytes, []
        for access in self._accesses:
            first, last, queue, number, wrote = access
            if self.host_has_seen[queue] >= number:
                continue
            if first < end and address < last and (writes or wrote) and work.seen[queue] < number:
                raise Race(f"{work.queue} does not wait for {queue}")
            if not (writes and address <= first and last <= end):
                kept.append(access)
        self._accesses = [*kept, (address, end, work.queue, work.seen[work.queue], writes)]
        work.after += self._take_poisonings(address, size_bytes)


@contextlib.contextmanager
def simulated(seed=0, slowness=ERRATIC):
    """Models that are paged in this block compute on the device that it yields."""
    device = SimulatedDevice(seed, slowness)
    acquire, give_back = Stage.acquire, Room.give_back

    def acquire_and_compute(stage, accesses, **options):
        leases = acquire(stage, accesses, **options)
        device.compute(leases)
        return leases

    def poison_and_give_back(room, buffer):
        device.poison(buffer)
        give_back(room, buffer)

    with (
        mock.patch.object(store, "choose_device", return_value=device),
        mock.patch.object(Stage, "acquire", acquire_and_compute),
        mock.patch.object(Room, "give_back", poison_and_give_back),
    ):
        yield device
        device.finish()
