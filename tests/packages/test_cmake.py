"""The C++ library, installed from build/release and then moved, as a package of it would be."""

import functools
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from installing import BUILD, PROJECT, ROOT, run


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cmake")
    run("cmake", "--build", BUILD)
    run("cmake", "--install", BUILD, "--prefix", folder / "installed")
    return (folder / "installed").rename(folder / "moved")


def test_the_example_trains_from_disk(prefix, tmp_path):
    options = [f"-DCMAKE_PREFIX_PATH={prefix}", "-DCMAKE_BUILD_TYPE=Release"]
    warnings = "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror"
    run("cmake", "-S", ROOT / "examples/cpp", "-B", tmp_path, "-G", "Ninja", *options, warnings)
    run("cmake", "--build", tmp_path)
    assert f"{prefix}/lib" in run("ldd", tmp_path / "train").stdout

    output = run(tmp_path / "train", tmp_path).stdout
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < losses[0] / 10
    assert float(re.search(r"wrote (\S+) MiB", output)[1]) > 200
    assert "nowhere" in run(tmp_path / "train", tmp_path / "nowhere", fails=True).stderr


def test_each_header_compiles_alone_with_only_the_standard_library(prefix):
    headers = sorted((prefix / "include/overspill").rglob("*.h"))
    assert len(headers) == len(list((ROOT / "include").rglob("*.h"))) > 0
    # The compiler would find another library's header in /usr/include.
    for header in headers:
        for name in re.findall(r"#\s*include\s*(\S+)", header.read_text()):
            assert re.fullmatch(r'<\w+>|"overspill/[\w/]+\.h"', name), header

    def check(header):
        flags = ["-std=c++20", "-fsyntax-only", "-Wall", "-Wextra", "-Werror"]
        source = f"#include <{header.relative_to(prefix / 'include')}>\n"
        run("c++", *flags, "-I", prefix / "include", "-x", "c++", "-", input=source)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(check, headers))


def test_the_program_comes_too_and_no_python(prefix):
    assert run(prefix / "bin/overspill", "--version").stdout == f"overspill {PROJECT['version']}\n"
    assert not list(prefix.rglob("_native*"))


def configure_without_fmt(folder, index):
    hidden = "-DCMAKE_DISABLE_FIND_PACKAGE_fmt=ON"
    variables = {"PIP_INDEX_URL": index, "OVERSPILL_DOWNLOADS": str(folder / "downloads")}
    command = ["cmake", "-S", ROOT, "-B", folder / "build", "-G", "Ninja", hidden]
    return " ".join(run(*command, env=os.environ | variables, fails=True).stderr.split())


@pytest.fixture
def index(tmp_path):
    """The address of a package index that serves tmp_path."""
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_missing_library_comes_from_pips_index_and_is_checked(index, tmp_path):
    message = configure_without_fmt(tmp_path, f"{index}/simple/")
    archive = re.search(r"cannot download (helics\S+gz)", message)[1]
    assert "PIP_INDEX_URL" in message and "OVERSPILL_DOWNLOADS" in message

    (tmp_path / "simple/helics").mkdir(parents=True)
    (tmp_path / archive).write_text("another file")
    for folder in (index, "", "../.."):
        link = f'<a href="{folder}/{archive}#sha256=0">{archive}</a>'
        (tmp_path / "simple/helics/index.html").write_text(link)
        assert "is not the file" in configure_without_fmt(tmp_path, f"{index}/simple/")
        assert (tmp_path / "downloads" / archive).read_text() == "another file"
        (tmp_path / "downloads" / archive).unlink()
