"""Hosts that bind threads, limit mappings or addresses, or have no shared mappings."""

import io
import os
import platform
from pathlib import Path

import pytest
import support
import torch
from support import assert_identical, roomy

import overspill

HERE = Path(__file__).parent


def count_mappings():
    return len(Path("/proc/self/maps").read_text().splitlines())


def test_saving_many_tensors_takes_few_mappings(tmp_path):
    plain = torch.nn.ParameterList(torch.full((4,), float(i)) for i in range(600))
    expected = support.weights(plain)
    model = overspill.spill(plain, roomy(tmp_path))
    before = count_mappings()
    torch.save(model.state_dict(), file := io.BytesIO())
    assert count_mappings() - before < 60
    file.seek(0)
    assert_identical(torch.load(file), expected)


ON_AN_ODD_HOST = """
    import ctypes, errno, io, mmap, os, pathlib, resource, struct, sys
    allowed = os.sched_getaffinity(0)
    import overspill, pytest, torch
    from support import *

    # As FUSE with direct_io does, the kernel refuses to map a file as shared.
    LOAD, EQUALS, HAS_BITS, RETURN, FAIL, ALLOW, MMAP = 0x20, 0x15, 0x45, 6, 0x50000, 0x7FFF0000, 9
    rules = [
        (LOAD, 0, 0, 0), (EQUALS, 0, 3, MMAP), (LOAD, 0, 0, 40), (HAS_BITS, 0, 1, mmap.MAP_SHARED),
        (RETURN, 0, 0, FAIL | errno.ENODEV), (RETURN, 0, 0, ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    program = struct.pack("HP", len(rules), ctypes.addressof(code))
    prctl = ctypes.CDLL(None).prctl
    assert prctl(38, 1, 0, 0, 0) == 0 and prctl(22, 2, program, 0, 0) == 0

    folder = pathlib.Path(sys.argv[1])
    bound = os.sched_getaffinity(0)
    assert len(bound) == 1
    model = overspill.spill(mlp(), tight(mlp(), folder, io="threads"))
    optimizer = overspill.AdamW(model.parameters())
    for value in (3, 4):
        train(model, optimizer, mlp_loss, steps=1)
        torch.save(model.state_dict(), file := io.BytesIO())
        file.seek(0)
        assert_identical(dict(torch.load(file)), weights(model))
        ctypes.c_float.from_address(model[0].bias.data_ptr()).value = value
        assert model[0].bias[0].item() == value

    tasks = pathlib.Path("/proc/self/task").iterdir()
    ours = [task for task in tasks if (task / "comm").read_text() == "overspill\\n"]
    assert len(ours) >= 8 and all(os.sched_getaffinity(int(t.name)) == allowed for t in ours)
    assert os.sched_getaffinity(0) == bound

    overspill.save_checkpoint(folder / "run", model, optimizer)
    size = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
    resource.setrlimit(resource.RLIMIT_AS, (size + (3 << 20), -1))
    with pytest.raises(overspill.Error, match="allocate memory"):
        overspill.save_checkpoint(folder / "run", model, optimizer)
    resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
    overspill.save_checkpoint(folder / "run", model, optimizer)
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the filter has x86-64's call numbers")
def test_bound_threads_no_shared_mappings_and_an_address_limit(tmp_path):
    environment = {**os.environ, "OMP_PROC_BIND": "true", "OMP_PLACES": "threads"}
    support.run_python(ON_AN_ODD_HOST, tmp_path, env=environment, cwd=HERE)
