"""What is too slow for every change: builds from nothing, other PyTorches and emulated CPUs."""

import platform
import re
import shutil
from importlib import metadata

import pytest
from installing import PROJECT, ROOT, Environment, run
from packaging.requirements import Requirement

NEWEST_TORCH = "2.14.1"
EXTRAS = ["hf", "lora", "trl"]
TEST_TOOLS = ["hypothesis", "pytest", "pytest-timeout", "xxhash"]
# Where a new release of PyTorch or of Hugging Face's libraries would show first.
CORE_TESTS = ["checkpoint", "gradients", "hf_peft", "hf_trainer", "loading", "paged_tensor"]


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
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
    torch = metadata.version("torch").partition("+")[0]
    return Environment(tmp_path_factory.mktemp("env")).install(wheel, f"torch=={torch}")


@pytest.fixture(scope="module")
def losses(installed, job, tmp_path_factory):
    report = installed.finetune(job, tmp_path_factory.mktemp("reference"))
    return pytest.approx(report["losses"], rel=1e-3)


def lowest_releases():
    optional = [line for extra in EXTRAS for line in PROJECT["optional-dependencies"][extra]]
    requirements = map(Requirement, [*PROJECT["dependencies"], *optional])
    return {r.name: s.version for r in requirements for s in r.specifier if s.operator == ">="}


def test_the_wheels_tag_is_the_newest_glibc_that_it_needs(wheel, installed):
    binaries = [installed.bin / "overspill", *installed.packages.glob("overspill/**/*.so*")]
    needs = re.findall(r"GLIBC_2\.(\d+)", run("readelf", "--version-info", *binaries).stdout)
    assert int(re.search(r"manylinux_2_(\d+)", wheel.name)[1]) >= max(map(int, needs))
    assert (installed.bin / "overspill").read_bytes().startswith(b"\x7fELF")


def test_the_sdist_installs(dist, job, losses, tmp_path):
    (sdist,) = dist.glob("*.tar.gz")
    environment = Environment(tmp_path / "env").borrow_dependencies()
    assert environment.install("--no-cache-dir", sdist).finetune(job, tmp_path)["losses"] == losses


def test_a_git_url_installs(job, losses, tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("This is not a git checkout.")
    commit = run("git", "rev-parse", "HEAD", cwd=ROOT).stdout.strip()
    environment = Environment(tmp_path / "env").borrow_dependencies()
    environment.install("--no-cache-dir", f"git+{ROOT.as_uri()}@{commit}")
    assert environment.finetune(job, tmp_path)["losses"] == losses


@pytest.mark.parametrize(
    "releases", [lowest_releases(), {"torch": NEWEST_TORCH}], ids=["lowest", "newest"]
)
def test_the_same_wheel_with_other_releases(releases, wheel, job, losses, tmp_path):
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
