"""The files are as docs/checkpoint-format.md says, and those of every release keep opening."""

import json
import runpy
import shutil
import struct
from pathlib import Path

import pytest
import torch
import xxhash
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from resumable import advance, make_engine, state_of
from safetensors.torch import load_file, save_file
from support import assert_identical, roomy

import overspill
from overspill import CheckpointError
from overspill.core.optim import masters

VERSION_1 = Path(__file__).parents[1] / "data/checkpoint-v1"
job = runpy.run_path(str(VERSION_1 / "job.py"))


def digest(data):
    return xxhash.xxh3_64_hexdigest(data)


def piece_checksum(tensor, block_bytes):
    data = tensor.reshape(-1).view(torch.uint8).numpy().tobytes()
    blocks = [data[at : at + block_bytes] for at in range(0, len(data), block_bytes)]
    return digest(b"".join(struct.pack("<Q", xxhash.xxh3_64_intdigest(each)) for each in blocks))


def header_of(path):
    data = path.read_bytes()
    return data[: 8 + struct.unpack_from("<Q", data)[0]]


def read_by_the_book(folder):
    first, rest = (folder / "manifest.json").read_bytes().split(b"\n", 1)
    assert first.decode() == f'{{"checksum": "{digest(rest)}",'
    manifest, tensors = json.loads(first + rest), {}
    for file in manifest["files"]:
        path = folder / file["name"]
        assert (path.stat().st_size, digest(header_of(path))) == (
            file["size_bytes"],
            file["header_checksum"],
        )
        stored = load_file(path)
        for piece in file["pieces"]:
            tensor = tensors[piece["tensor"]] = stored.pop(piece["tensor"])
            assert piece_checksum(tensor, piece["block_bytes"]) == piece["checksum"]
            assert (piece["begin"], piece["end"]) == (0, tensor.numel())
        assert all(name.startswith("padding/") and not t.any() for name, t in stored.items())
    return manifest, tensors


def write_manifest(folder, manifest):
    rest = json.dumps({k: v for k, v in manifest.items() if k != "checksum"})[1:]
    (folder / "manifest.json").write_text(f'{{"checksum": "{digest(rest.encode())}",\n{rest}')


def write_by_the_book(folder, manifest, tensors, parts):
    """Each tensor in so many pieces, as that many ranks would write it."""
    folder.mkdir(exist_ok=True)
    files = []
    for part in range(parts):
        path, pieces, stored = folder / f"part{part}.safetensors", [], {}
        for name, tensor in tensors.items():
            begin, end = (tensor.numel() * edge // parts for edge in (part, part + 1))
            stored[name] = tensor.reshape(-1)[begin:end].clone()
            checksum = piece_checksum(stored[name], 5000)
            pieces.append(
                {
                    "tensor": name,
                    "begin": begin,
                    "end": end,
                    "block_bytes": 5000,
                    "checksum": checksum,
                }
            )
            manifest["tensors"][name]["shape"] = list(tensor.shape)
        save_file(stored, path)
        sizes = {"size_bytes": path.stat().st_size, "header_checksum": digest(header_of(path))}
        files.append({"name": path.name, **sizes, "pieces": pieces})
    write_manifest(folder, {**manifest, "files": files})


def test_other_programs_can_read_and_write_the_format(tmp_path):
    engine = make_engine(tmp_path, "bf16")
    advance(engine, 3)
    engine.save_checkpoint(tmp_path, "ours")
    manifest, tensors = read_by_the_book(tmp_path / "ours")
    state = state_of(engine)
    master = (tensors["model/wide.weight"].view(torch.int16).int() << 16) + tensors[
        "remainder/wide.weight"
    ]
    assert_identical(master.view(torch.float32), state["wide.weight master"])
    assert_identical(tensors["optimizer/exp_avg/gain"], state["gain exp_avg"])

    write_by_the_book(tmp_path / "theirs", manifest, tensors, parts=3)
    other = make_engine(tmp_path, "bf16", seed=1)
    other.load_checkpoint(tmp_path, "theirs")
    assert_identical(state_of(other), state)


def test_the_files_do_not_depend_on_budget_or_drives(tmp_path):
    manifests = []
    for name, memory in (("a", None), ("b", "roomy")):
        (tmp_path / name).mkdir()
        engine = make_engine(tmp_path / name, memory=memory)
        advance(engine, 2)
        engine.save_checkpoint(tmp_path / name, "saved")
        manifests.append(read_by_the_book(tmp_path / name / "saved")[0])
    assert manifests[0]["files"] == manifests[1]["files"]


@pytest.mark.filterwarnings("ignore:The optimizer takes the settings")
def test_version_1_opens_whole(tmp_path):
    """The folder is as its release wrote it, and must never be written again."""
    engine = job["build"](roomy(tmp_path), seed=1)
    _, client_state = engine.load_checkpoint(VERSION_1 / "saved")
    expected = load_file(VERSION_1 / "expected.safetensors")
    assert_identical(client_state.pop("tensor"), job["CLIENT_TENSOR"])
    assert client_state == job["CLIENT_STATE"]
    assert (engine.global_steps, engine.micro_steps) == (3, 7)
    assert masters.remainder_of(engine.module.up.weight).clone().any()
    assert_identical(job["observe"](engine), expected)


@pytest.fixture
def copied(tmp_path):
    folder = shutil.copytree(VERSION_1 / "saved", tmp_path / "saved") / "global_step3"
    return folder, json.loads((folder / "manifest.json").read_text())


def test_a_newer_version_is_refused_by_name_and_never_passed_over_or_replaced(copied, tmp_path):
    folder, _ = copied
    engine = job["build"](roomy(tmp_path))
    engine.save_checkpoint(folder.parent, "newer")
    (folder.parent / "newer/manifest.json").write_text('{"checksum": 0, "version": 3}')
    for use in (engine.load_checkpoint, lambda root: engine.save_checkpoint(root, "newer")):
        with pytest.raises(CheckpointError, match="format version 3.*up to version 2.*Install"):
            use(folder.parent)


@pytest.mark.parametrize("way", ["../{}", "{root}/{}", "inner/../../{}"])
def test_a_manifest_cannot_point_outside_its_folder(way, copied, tmp_path):
    folder, manifest = copied
    name = manifest["files"][0]["name"]
    (folder / name).rename(folder.parent / name)
    (folder / "inner").mkdir()
    manifest["files"][0]["name"] = way.format(name, root=folder.parent)
    write_manifest(folder, manifest)
    with pytest.raises(CheckpointError, match="not the name of a file in its folder"):
        job["build"](roomy(tmp_path)).load_checkpoint(folder)


def places(value, place=()):
    yield place
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from places(item, (*place, key))


JUNK = [None, -1, 2**70, 0.5, "", "load", "os.system", "tensor", "state/1", "O", [], [[]], {}]
JUNK += [{"$type": "reduce", "value": "os.system"}, {"$type": "dtype", "value": "load"}]


@pytest.mark.filterwarnings("ignore")
@settings(
    max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(data=st.data())
def test_a_mangled_state_loads_or_is_a_checkpoint_error(data, tmp_path):
    manifest, tensors = read_by_the_book(VERSION_1 / "saved/global_step3")
    state = json.loads(tensors["state/json"].numpy().tobytes())
    *path, last = data.draw(st.sampled_from(list(places(state))[1:]))
    parent = state
    for key in path:
        parent = parent[key]
    parent[last] = data.draw(st.sampled_from(JUNK))
    tensors["state/json"] = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
    write_by_the_book(tmp_path / "mangled", manifest, tensors, parts=1)

    model = job["Model"]()
    before = model.up.weight.clone()
    optimizer = torch.optim.AdamW(model.parameters())
    try:
        overspill.load_checkpoint(tmp_path / "mangled", model, optimizer)
    except CheckpointError as error:
        refusing = "failed half way" in str(error)
        assert refusing == bool(model._forward_pre_hooks)
        assert refusing or torch.equal(model.up.weight, before)


def test_a_manifest_that_passed_through_windows_opens(copied, tmp_path):
    manifest = copied[0] / "manifest.json"
    manifest.write_bytes(b"\xef\xbb\xbf" + manifest.read_bytes().replace(b"\n", b"\r\n"))
    assert job["build"](roomy(tmp_path)).load_checkpoint(copied[0])[0] == str(copied[0])
