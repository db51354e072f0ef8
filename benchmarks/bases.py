"""Frozen bases that are read in place or quantized, and tensors that are larger than the budget."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import measure
from measure import GIB, MIB
from results import WARM_UP_STEPS, Findings, Options, Row
from workloads import BF16_TOKENS, CPU_HAS_BF16, LLAMAS, TIMED_DTYPE

_LLAMA_1B = {"model_type": "llama", **LLAMAS["1B"], "use_cache": False}
_SENTENCE = "Overspill reads a frozen model where it lies, and trains small adapters beside it."
_TEXT = _SENTENCE if CPU_HAS_BF16 else "Overspill trains."
_SOUPS_MEMORY = {32: "460MiB", 512: "620MiB"}  # by tokens: in bf16 both are then equally large
_job: dict[str, Any] = {}  # in a worker


def _apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _save(fields: dict[str, Any], folder: Path, *, only_config: bool = False) -> int:
    import random_models

    fields = {**getattr(random_models, fields.pop("like", ""), {}), **fields}
    if only_config:
        random_models.save_config(fields, folder)
        return 0
    return random_models.save(fields, folder)


@contextlib.contextmanager
def _saved(options: Options, fields: dict[str, Any]) -> Iterator[tuple[Path, int]]:
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        yield Path(folder, "base"), _apart(_save, dict(fields), Path(folder, "base"))


def _start(system: str, base: Path, memory: str, dtype: str) -> None:
    """`system` is overspill, nf4, stock or soup. The last three have an NF4 base."""
    import peft
    import torch
    import transformers

    import overspill
    from overspill.finetune.model.packing import nf4_settings

    measure.forget_peak()
    _job.update(resident=measure.resident_bytes(), written=measure.written_bytes())
    targets = ["q_proj", "v_proj"]
    adapters = peft.LoraConfig(r=8, target_modules=targets, task_type="CAUSAL_LM")
    keywords: dict[str, Any] = {"dtype": getattr(torch, dtype)}
    if system != "overspill":
        keywords["quantization_config"] = transformers.BitsAndBytesConfig(
            **nf4_settings(keywords["dtype"])
        )
    start = time.perf_counter()
    if system == "soup":
        model = _streamed_by_soup(base, adapters, dtype)
    else:
        load: Any = transformers.AutoModelForCausalLM.from_pretrained
        if system != "stock":
            load = overspill.from_pretrained
            keywords["config"] = {"overspill": {"memory": memory, "paths": [base.parent]}}
        model = load(base, **keywords)
        _job["load_seconds"] = time.perf_counter() - start
        model = peft.get_peft_model(model, adapters)
    generator = torch.Generator().manual_seed(0)
    trained = dict(
        sorted((k.replace(".inner", ""), v) for k, v in model.named_parameters() if v.requires_grad)
    )
    for name, each in trained.items():
        if "lora_A" in name:
            each.detach().copy_(torch.randn(each.shape, generator=generator) / 64)
    kind = torch.optim.AdamW if system in ("stock", "soup") else overspill.AdamW
    _job.update(model=model.train(), optimizer=kind(trained.values(), lr=1e-4))


def _streamed_by_soup(base: Path, adapters: Any, dtype: str) -> Any:
    """Its disk tier, set up as its trainer does."""
    from soup_cli.utils import layer_shard, layer_stream_runtime

    folder = str(base.parent / "soup")
    names = {"quant": "nf4", "double_quant": True, "dtype": dtype}
    skeleton = layer_stream_runtime.build_meta_skeleton(str(base), **names)
    suffixes = layer_stream_runtime.quantised_layer_suffixes(skeleton)
    index = layer_shard.shard_checkpoint(
        str(base), folder, arch="llama", quant_suffixes=suffixes, quant_device="cpu", **names
    )
    model, _job["runtime"] = layer_stream_runtime.build_streamed_model(
        model_id=str(base),
        shard_dir=folder,
        index=index,
        lora_config=adapters,
        device="cpu",
        pin=False,
        tier="disk",
        **names,
    )
    return model


def _recompute() -> None:
    _job["model"].gradient_checkpointing_enable({"use_reentrant": False})


def _step(tokens: int, count: int = 1) -> dict[str, float]:
    import torch

    import overspill

    model, optimizer = _job["model"], _job["optimizer"]
    batches = list(
        torch.randint(8000, (count, 1, tokens), generator=torch.Generator().manual_seed(1))
    )
    measure.forget_peak()
    start, read = time.perf_counter(), measure.read_bytes()
    if count == 1:
        (loss := model(input_ids=batches[0], labels=batches[0]).loss).backward()
    else:
        loss = overspill.accumulate(lambda x: model(input_ids=x, labels=x).loss, batches)[0]
    optimizer.step()
    optimizer.zero_grad()
    quantized = (getattr(each, "quant_state", None) for each in model.parameters())
    return {
        "seconds": time.perf_counter() - start,
        "loss": loss.item(),
        "read": measure.read_bytes() - read,
        "written": measure.written_bytes() - _job["written"],
        "peak": measure.peak_resident_bytes() - _job["resident"],
        "adapter_bytes": sum(each.nbytes for each in model.parameters() if each.requires_grad),
        "load_seconds": _job.get("load_seconds", 0),
        "quantized": sum(each.shape.numel() for each in filter(None, quantized)),
    }


def _worker(system: str, base: Path, memory: str, dtype: str = "bfloat16") -> ProcessPoolExecutor:
    pool = ProcessPoolExecutor(1, get_context("spawn"))
    pool.submit(_start, system, base, memory, dtype).result()
    return pool


def traffic(options: Options) -> Findings:
    """The kernel counts the bytes."""
    found = Findings()
    with _saved(options, _LLAMA_1B) as (base, size_bytes):
        with _worker("overspill", base, "512MiB") as pool:
            last = [pool.submit(_step, BF16_TOKENS).result() for _ in range(3)][-1]
        measured = f"{last['written']:,} bytes in all; loading takes {last['load_seconds']:.1f} s"
        work = "LoRA on 1B: bytes written for each frozen parameter, beyond the adapters' size"
        beyond = max(0, last["written"] - last["adapter_bytes"])
        found.rows.append(Row(work, measured, beyond / (size_bytes / 2), at_most=0))
        with _worker("nf4", base, "192MiB") as pool:
            pool.submit(_recompute).result()
            for count in (1, 8):
                steps = [pool.submit(_step, BF16_TOKENS, count).result() for _ in range(3)]
                before, last = steps[-2:]
                moved = last["read"] + last["written"] - before["written"]
                work = f"LoRA on NF4, {count} x {BF16_TOKENS} tokens: bytes a quantized parameter"
                measured = f"{moved / MIB:,.0f} MiB, in {last['peak'] / MIB:.0f} MiB"
                found.rows.append(Row(work, measured, moved / last["quantized"], at_most=1.1))
    return found


def _take_turns(
    names: list[str], base: Path, tokens: int, turns: int
) -> dict[str, list[dict[str, float]]]:
    steps: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    with contextlib.ExitStack() as stack:
        memory = _SOUPS_MEMORY[tokens]
        pools = {x: stack.enter_context(_worker(x, base, memory, TIMED_DTYPE)) for x in names}
        if tokens > 32:  # Soup always recomputes, and would now take less memory
            pools["nf4"].submit(_recompute).result()
        for turn in range(turns):
            for name in names[turn % 3 :] + names[: turn % 3]:
                steps[name].append(pools[name].submit(_step, tokens).result())
    return steps


def beside_soup(options: Options) -> Findings:
    found = Findings()
    with _saved(options, _LLAMA_1B) as (base, _):
        names = ["nf4", "soup", "stock"]
        for tokens in _SOUPS_MEMORY:
            steps = _take_turns(names, base, tokens, WARM_UP_STEPS + options.rounds)
            losses = [steps[name][-1]["loss"] for name in names]
            if max(losses) > 1.02 * min(losses) or losses[0] >= steps["nf4"][0]["loss"]:
                raise RuntimeError(f"The losses differ, or do not fall: {losses}")
            timed = {name: steps[name][WARM_UP_STEPS:] for name in names}
            own, soup, stock = (
                found.median(f"{name}/{tokens}", (x["seconds"] for x in timed[name]))
                for name in names
            )
            peaks = [f"{timed[name][-1]['peak'] / MIB:,.0f} MiB" for name in names]
            read = [statistics.mean(x["read"] for x in timed[name]) / MIB for name in names]
            work = f"NF4 LoRA on 1B, {tokens} tokens in {TIMED_DTYPE}: speed over"
            beside = f"{own:.2f} s in {peaks[0]}, reading {read[0]:,.0f} MiB;"
            measured = f"{beside} {soup:.2f} s in {peaks[1]}, reading {read[1]:,.0f} MiB"
            found.rows += [
                Row(f"{work} Soup's from disk", measured, soup / own, at_least=1.5),
                Row(f"{work} stock QLoRA's in RAM", f"{stock:.2f} s in {peaks[2]}", stock / own),
            ]
    return found


def _train_large_tensor(folder: str) -> tuple[int, list[float], float]:
    import torch
    import transformers

    import overspill

    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, vocab_size=256_000, use_cache=False)
    kind, losses = transformers.LlamaForCausalLM, []
    measure.forget_peak()
    before = measure.resident_bytes()
    with overspill.zero.Init(
        config_dict_or_path={"overspill": {"memory": "256MiB", "paths": [folder]}}
    ):
        model = kind(config)
    optimizer, ids = overspill.AdamW(model.parameters(), lr=1e-4), torch.randint(256_000, (1, 8))
    for _ in range(4):
        start = time.perf_counter()
        (loss := model(input_ids=ids, labels=ids).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(round(loss.item(), 2))
    return measure.peak_resident_bytes() - before, losses, time.perf_counter() - start


def large_tensor(options: Options) -> Findings:
    peak_bytes, losses, seconds = _apart(_train_large_tensor, options.folder)
    if losses[-1] >= losses[0]:
        raise RuntimeError(f"The loss does not fall: {losses}")
    work = "Full training with two tensors of 1.05 GB and `memory: 256MiB`: MiB above the imports"
    return Findings([Row(work, f"{seconds:.1f} s a step, losses {losses}", peak_bytes / MIB)])


def _command(*arguments: Any) -> tuple[dict[str, Any], int]:
    """Its JSON, and the peak size of its process."""
    command = [str(x) for x in (Path(sys.executable).with_name("overspill"), *arguments, "--json")]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    return json.loads(output), usage.ru_maxrss * 1024


def _plan(like: str, folder: Path, flags: list[str]) -> int:
    _save({"like": like}, folder, only_config=True)
    planned, _ = _command("plan", folder, *flags, "--disk-speed", "3GB", "--tflops", 100)
    return planned["least_memory_bytes"]


def full_width(options: Options) -> Findings:
    """DeepSeek-V3 gets enough layers of experts, at 11.5 GB each, to be larger than the RAM."""
    found, ram_bytes = Findings(), os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    layers = {"num_hidden_layers": 1 + -(-ram_bytes // 11_500_000_000), "first_k_dense_replace": 1}
    for name, like, sizes, extra in (
        ("Llama 70B", "LLAMA_70B", {"num_hidden_layers": 2}, []),
        ("Llama 70B in NF4", "LLAMA_70B", {"num_hidden_layers": 2}, ["--quantize", "nf4"]),
        ("DeepSeek-V3", "DEEPSEEK_V3", layers, []),
    ):
        flags = ["--lora", "4", "--seq-len", "32", *extra]
        with _saved(options, {"like": like, **sizes}) as (base, size_bytes):
            least_bytes = _apart(_plan, like, base.with_name("whole"), flags)
            (data := base.with_name("data.txt")).write_text(_TEXT)
            places = ("--data", data, "--output", base.with_name("tuned"), "--path", base.parent)
            start = time.perf_counter()
            report, peak_bytes = _command(
                "finetune", base, *flags, *places, "--memory", "1GiB", "--steps", 4
            )
        losses = [round(each, 2) for each in report["losses"]]
        if losses[-1] >= losses[0]:
            raise RuntimeError(f"The loss does not fall: {losses}")
        measured = (
            f"{sizes['num_hidden_layers']} layers, {size_bytes / 1e9:.1f} GB of files, with 1GiB: "
            f"losses {losses} in {time.perf_counter() - start:.0f} s, and a peak of "
            f"{peak_bytes / MIB:,.0f} MiB with PyTorch"
        )
        work = f"LoRA on {name}: least `memory` by `plan`, in GiB"
        found.rows.append(Row(work, measured, least_bytes / GIB, at_most=1))
    return found
