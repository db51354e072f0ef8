"""A wheel from the objects in build/release, installed with nothing but its dependencies."""

import ctypes
import errno
import json
import re
import struct
import sys
from pathlib import Path

import pytest
from installing import BUILD, PROJECT, Environment, run

SYSTEM_LIBRARIES = {"libc.so.6", "libgcc_s.so.1", "libm.so.6", "libstdc++.so.6"}
SYSTEM_LIBRARIES |= {"libdl.so.2", "libpthread.so.0"}  # a part of libc from glibc 2.34 on

USERS_CODE = """
import overspill
from overspill import _native

reveal_type(_native.check_budget)
reveal_type(overspill.ConfigError("no"))
overspill.stats()
"""


@pytest.fixture(scope="module")
def installed(checkout_wheel, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("env")).borrow_dependencies()
    return environment.install("--no-index", checkout_wheel)


@pytest.fixture(params=["module", "program"])
def binary(request, installed):
    (module,) = installed.packages.glob("overspill/_native*.so")
    return module if request.param == "module" else installed.bin / "overspill"


def forbid_io_uring():
    """As Docker's seccomp profile does. The call has this number on every architecture."""
    io_uring_setup, load, jump_if_equal, answer = 425, 0x20, 0x15, 0x06
    steps = [
        (load, 0, 0, 0),
        (jump_if_equal, 0, 1, io_uring_setup),
        (answer, 0, 0, 0x00050000 | errno.EPERM),
        (answer, 0, 0, 0x7FFF0000),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    no_new_privileges, set_seccomp, filter_mode = 38, 22, 2
    prctl = ctypes.CDLL(None).prctl
    assert prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert prctl(set_seccomp, ctypes.c_ulong(filter_mode), program) == 0


def test_finetune_gives_the_same_losses_where_io_uring_is_forbidden(installed, job, tmp_path):
    (tmp_path / "forbidden").mkdir()
    usual = installed.finetune(job, tmp_path)
    forbidden = installed.finetune(job, tmp_path / "forbidden", preexec_fn=forbid_io_uring)
    assert forbidden["losses"] == usual["losses"]
    assert forbidden["stats"]["io_backend"] in {"aio", "threads"}
    assert min(report["stats"]["bytes_written"] for report in (usual, forbidden)) > 2**24


def test_the_package_and_the_program_have_the_projects_version(installed):
    found = installed.evaluate("import overspill as o; print(o.__version__, o.__file__)")
    assert found == f"{PROJECT['version']} {installed.packages}/overspill/__init__.py"
    assert installed.run("overspill", "--version").stdout == f"overspill {PROJECT['version']}\n"


def test_the_wheel_has_the_stable_abi_from_python_3_12_on(checkout_wheel, installed):
    (module,) = installed.packages.glob("overspill/_native*.so")
    own = f"cp3{sys.version_info.minor}"
    stable = sys.version_info >= (3, 12)
    assert checkout_wheel.name.split("-")[2:4] == (["cp312", "abi3"] if stable else [own, own])
    assert (module.name == "_native.abi3.so") == stable


def test_libraries_come_from_the_wheel_and_have_notices(installed, binary):
    (licences,) = installed.packages.glob("overspill-*.dist-info/licenses")
    assert "Apache License" in (licences / "LICENSE").read_text()
    notices = (licences / "THIRD-PARTY-NOTICES").read_text().lower().replace("highway", "hwy")
    libraries = dict(re.findall(r"(\S+) => (\S+)", run("ldd", binary).stdout))
    assert "libc.so.6" in libraries
    for name in libraries.keys() - SYSTEM_LIBRARIES:
        assert Path(libraries[name]).resolve().is_relative_to(installed.folder), name
        assert name.removeprefix("lib").rpartition("-")[0] in notices


def test_gcc_11s_libstdcxx_is_enough(binary):
    if int(run("c++", "-dumpversion").stdout.split(".")[0]) > 12:
        pytest.skip("A later compiler than GCC 12 needs its own libstdc++.")
    versions = re.findall(r"GLIBCXX_3\.4\.(\d+)", run("readelf", "--version-info", binary).stdout)
    assert max(map(int, versions)) <= 29


def test_no_compiler_flag_names_a_processor(installed):
    commands = json.loads((BUILD / "compile_commands.json").read_text())
    flags = {flag for entry in commands for flag in entry["command"].split()}
    assert "-O3" in flags
    assert not [flag for flag in flags if re.match(r"-m(arch|cpu|avx|sse|fma|bmi|f16c)", flag)]


def test_a_users_mypy_sees_the_types(installed, tmp_path):
    (tmp_path / "user.py").write_text(USERS_CODE)
    # Reading these would take most of a minute.
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\n[mypy-numpy.*,torch.*,transformers.*]\n"
        "follow_imports = skip\nfollow_imports_for_stubs = True\n"
    )
    mypy = [sys.executable, "-m", "mypy", "--python-executable", installed.python, "user.py"]
    lines = run(*mypy, cwd=tmp_path, fails=True).stdout.splitlines()
    assert re.search(r'Revealed type is "def \(.*int', lines[0])
    assert 'Revealed type is "overspill._native.ConfigError"' in lines[1]
    assert 'Missing positional argument "model"' in lines[2]
    assert lines[3].startswith("Found 1 error")
