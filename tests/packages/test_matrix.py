"""What is too slow for every change: builds from nothing, other releases and emulated CPUs."""

import os
import platform
import re
import shutil
import subprocess
import sys

import pytest
from installing import PROJECT, ROOT, Environment, rehearse, run, same_torch
from packaging.requirements import Requirement
from packaging.version import Version

TOOLCHAIN = ROOT / "build/toolchain"  # GCC 11 for glibc 2.28, which scripts/dist installs
EXTRAS = ["hf", "lora", "trl"]
TEST_TOOLS = ["hypothesis", "pytest", "pytest-timeout", "xxhash"]
# Where a new release of PyTorch or of Hugging Face's libraries would show first.
CORE_TESTS = ["checkpoint", "gradients", "hf_peft", "hf_trainer", "loading", "paged_tensor"]
# What scripts/kit/__init__.py says of the GPU machine.
GPU_MACHINE = """
    torch==2.11.0 transformers==5.17.0 accelerate==1.15.0 huggingface-hub==1.33.0 numpy==2.5.2
    safetensors==0.8.0 aiohttp einops msgpack ninja pandas peft pip py-cpuinfo pyarrow pytest
    pytest-timeout pytest-xdist requests xxhash
"""


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    assert shutil.which("micromamba"), "Install micromamba."
    folder = tmp_path_factory.mktemp("dist")
    run(ROOT / "scripts/dist", folder)
    return folder


@pytest.fixture(scope="module")
def wheel(dist):
    (wheel,) = dist.glob("*.whl")
    return wheel


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """Borrows nothing: pip brings the dependencies, with the PyTorch of the other tests."""
    return Environment(tmp_path_factory.mktemp("env")).install(wheel, same_torch())


@pytest.fixture(scope="module")
def losses(installed, job, tmp_path_factory):
    report = installed.finetune(job, tmp_path_factory.mktemp("reference"))
    return pytest.approx(report["losses"], rel=1e-3)


@pytest.fixture(scope="module")
def stable_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stable")
    run(ROOT / "scripts/dist", "--python", find_python("3.12"), folder)
    (wheel,) = folder.glob("*-cp312-abi3-manylinux*.whl")
    return wheel


def find_python(version):
    """pyenv's stand-in on PATH fails unless that version is the chosen one."""
    name = f"python{version}"
    search = f"{name} -c 'import sys; print(sys.executable)' || pyenv whence --path {name}"
    found = subprocess.run(search, shell=True, capture_output=True, text=True).stdout.splitlines()
    assert found, f"Install Python {version}, on PATH or with pyenv."
    return found[-1]


def lowest_releases():
    optional = [line for extra in EXTRAS for line in PROJECT["optional-dependencies"][extra]]
    requirements = map(Requirement, [*PROJECT["dependencies"], *optional])
    lowest = {r.name: s.version for r in requirements for s in r.specifier if s.operator == ">="}
    # Older trainers of TRL's fail on transformers 5. LLaMA-Factory mends them, and is tested apart.
    # The newest pyarrow needs NumPy 2, and does not tell pip.
    return lowest | {"trl": "0.29.1", "pyarrow": "21"}


def newest_torch():
    """That the range admits and the index offers. If pip is held below it, the test fails."""
    (admitted,) = (r for r in map(Requirement, PROJECT["dependencies"]) if r.name == "torch")
    listing = run(sys.executable, "-m", "pip", "index", "versions", "torch").stdout
    offered = re.search(r"Available versions: (.*)", listing)[1].split(", ")
    return max(map(Version, admitted.specifier.filter(offered))).public


def on_glibc_2_28():
    """The loader of that release, which runs the program that follows."""
    (libraries,) = TOOLCHAIN.glob("*/sysroot/lib64")
    return libraries / "ld-2.28.so", "--library-path", f"{libraries}:{TOOLCHAIN}/lib"


def run_cpp_tests(folder, *options):
    flags = ["-G", "Ninja", "-DOVERSPILL_TESTS=ON", "-DOVERSPILL_PORTABLE=ON", *options]
    run("cmake", "-S", ROOT, "-B", folder, *flags)
    run("cmake", "--build", folder, "--parallel", os.cpu_count(), "--target", "tests/cpp/all")
    run("ctest", "--test-dir", folder, "--output-on-failure", "--no-tests=error")


def test_the_whole_gpu_kit_with_the_gpu_machines_releases(tmp_path):
    machine = Environment(tmp_path / "env", find_python("3.12")).install(*GPU_MACHINE.split())
    run(ROOT / "scripts/gpu-kit", tmp_path / "kit")
    printed = rehearse(machine, tmp_path / "kit", tmp_path / "results", python=machine.python)
    for package in ("liger", "trl", "deepspeed"):
        assert re.search(rf"(?m)^{package} .* passed$", printed)


def test_the_wheel_is_tagged_for_glibc_2_28_and_needs_no_more(wheel, installed):
    assert int(re.search(r"manylinux_2_(\d+)", wheel.name)[1]) <= 28
    for binary in (installed.bin / "overspill", *installed.packages.glob("overspill/**/*.so*")):
        headers = run("readelf", "--version-info", "--dynamic", binary).stdout
        assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", headers))) <= 28
        assert "libstdc++" not in headers and str(ROOT) not in headers


def test_the_wheel_trains_on_glibc_2_28(wheel, job, losses, tmp_path):
    version = f"python={sys.version_info.major}.{sys.version_info.minor}"
    run("micromamba", "create", "-qy", "-p", tmp_path / "conda", "-c", "conda-forge", version)
    environment = Environment(tmp_path / "env", tmp_path / "conda/bin/python")
    environment.borrow_dependencies().install("--no-index", "--no-deps", wheel)
    python = (*on_glibc_2_28(), environment.python)
    code = "import os; print(os.confstr('CS_GNU_LIBC_VERSION'))"
    assert environment.run(*python, "-c", code).stdout == "glibc 2.28\n"
    program = (*python, environment.bin / "overspill-finetune")
    assert environment.finetune(job, tmp_path, program=program)["losses"] == losses
    environment.run(*on_glibc_2_28(), environment.bin / "overspill", "--version")


@pytest.mark.usefixtures("dist")
def test_the_cpp_tests_pass_with_gcc_11_on_glibc_2_28(tmp_path):
    (c,), (cxx,) = (TOOLCHAIN.glob(f"bin/*-conda-linux-gnu-{name}") for name in ("gcc", "g++"))
    loader, _, libraries = on_glibc_2_28()
    linking = f"-DCMAKE_EXE_LINKER_FLAGS=-Wl,--dynamic-linker={loader},-rpath={libraries}"
    run_cpp_tests(tmp_path, f"-DCMAKE_C_COMPILER={c}", f"-DCMAKE_CXX_COMPILER={cxx}", linking)


def test_the_cpp_tests_pass_on_an_emulated_arm(tmp_path):
    assert shutil.which("aarch64-linux-gnu-g++"), "Install g++-aarch64-linux-gnu."
    emulator = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
    settings = {
        "SYSTEM_NAME": "Linux",
        "SYSTEM_PROCESSOR": "aarch64",
        "C_COMPILER": "aarch64-linux-gnu-gcc",
        "CXX_COMPILER": "aarch64-linux-gnu-g++",
        "CROSSCOMPILING_EMULATOR": ";".join(emulator),
    }
    run_cpp_tests(tmp_path, *(f"-DCMAKE_{name}={value}" for name, value in settings.items()))
    kernels = run(*emulator, tmp_path / "tests/cpp/optim_test", "--gtest_list_tests").stdout
    assert '"NEON"' in kernels


def test_the_sdist_installs_with_a_compiler_alone(dist, job, losses, tmp_path, monkeypatch):
    """The compiler is Ubuntu 22.04's release. It sees no header of this system's, and the build
    finds no other tool than the shell."""
    (sdist,) = dist.glob("*.tar.gz")
    (tools := tmp_path / "tools").mkdir()
    for name in ("gcc", "g++", "ar", "ranlib"):
        (tools / name).symlink_to(*TOOLCHAIN.glob(f"bin/*-conda-linux-gnu-{name}"))
    for name in ("sh", "uname"):
        (tools / name).symlink_to(shutil.which(name))
    environment = Environment(tmp_path / "env").borrow_dependencies()
    monkeypatch.setenv("PATH", str(tools))
    monkeypatch.delenv("OVERSPILL_DOWNLOADS", raising=False)
    assert environment.install("--no-cache-dir", sdist).finetune(job, tmp_path)["losses"] == losses


def test_a_git_url_installs(job, losses, tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("This is not a git checkout.")
    commit = run("git", "rev-parse", "HEAD", cwd=ROOT).stdout.strip()
    environment = Environment(tmp_path / "env").borrow_dependencies()
    environment.install("--no-cache-dir", f"git+{ROOT.as_uri()}@{commit}")
    assert environment.finetune(job, tmp_path)["losses"] == losses


@pytest.mark.parametrize("which", ["lowest", "newest"])
def test_the_same_wheel_with_other_releases(which, wheel, job, losses, tmp_path):
    releases = lowest_releases() if which == "lowest" else {"torch": newest_torch()}
    pins = [f"{name}=={version}" for name, version in releases.items()]
    with_extras = f"{wheel}[{','.join(EXTRAS)}]"
    environment = Environment(tmp_path / "env").install(with_extras, *pins, *TEST_TOOLS)
    torch = environment.evaluate("import torch; print(torch.__version__)")
    assert torch.startswith(releases["torch"])
    assert environment.finetune(job, tmp_path)["losses"] == losses
    (tmp_path / "lora").mkdir()
    environment.finetune(job, tmp_path / "lora", "--lora", 8)
    files = [ROOT / f"tests/python/test_{name}.py" for name in CORE_TESTS]
    run(environment.python, "-m", "pytest", "-q", f"--basetemp={tmp_path}/tests", *files)


@pytest.mark.parametrize("version", ["3.12", "3.13"])
def test_one_wheel_trains_from_python_3_12_on(version, stable_wheel, job, losses, tmp_path):
    environment = Environment(tmp_path / "env", find_python(version))
    environment.install(stable_wheel, same_torch())
    assert environment.evaluate("import sys; print(sys.version)").startswith(f"{version}.")
    assert environment.finetune(job, tmp_path)["losses"] == losses


@pytest.fixture
def qemu():
    if platform.machine() != "x86_64":
        pytest.skip("These processors are x86-64.")
    program = shutil.which("qemu-x86_64")
    assert program, "Install qemu-user."
    return program


def test_finetune_on_a_cpu_without_avx_512(qemu, installed, job, losses, tmp_path):
    # `overspill` would start this, and so leave the emulator.
    program = (qemu, "-cpu", "Haswell", installed.python, installed.bin / "overspill-finetune")
    report = installed.finetune(job, tmp_path, program=program)
    assert (report["stats"]["simd"], report["losses"]) == ("AVX2", losses)


def test_the_program_on_a_cpu_without_avx(qemu, installed, tmp_path):
    # NumPy does not start on this one, so there is no training.
    program = (qemu, "-cpu", "Nehalem", installed.bin / "overspill")
    result = installed.run(*program, "bench", "io", "--path", tmp_path, "--size", "8MiB", "--json")
    assert "read_bytes_per_second" in result.stdout
