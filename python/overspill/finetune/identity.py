"""What makes a job the same job, on any number of ranks."""

import zlib
from array import array
from collections.abc import Iterator
from typing import Any

import torch

from overspill import _native
from overspill._native import ConfigError
from overspill.config import Config
from overspill.core.cache.device_cache import whole
from overspill.core.paging import Storage, View, storage_of
from overspill.finetune import team
from overspill.finetune.batching.dataset import Dataset
from overspill.finetune.options import Options

DATA = "checksum of the tokenized data"
_LAYOUT = "the layout of the trained parameters"
_CHUNKS_AT_ONCE = 64
_GLOBAL_BATCH = "the global batch (--batch-size x --accumulate x ranks)"


def describe_job(
    options: Options, config: Config, dataset: Dataset, dtype: str, old_layout: bool
) -> dict[str, Any]:
    """All that must stay the same for a checkpoint to be this job's. None stands for a flag's
    default, as does a name that a checkpoint lacks. The config's "auto" values are not filled."""
    assert config.optimizer is not None
    rule = config.optimizer.rule
    settings = {name: value for name, value in rule.settings.items() if name != "lr"}
    if "betas" in settings:
        settings["beta1"], settings["beta2"] = settings.pop("betas")
    return {
        _LAYOUT: None if old_layout else 2,
        "--seed": options.seed,
        "--lora": options.lora or "off",
        "--lora-alpha": None
        if options.lora_alpha == 2 * (options.lora or 0)
        else options.lora_alpha,
        "--lora-targets": options.lora_targets and sorted(set(options.lora_targets)),
        "--quantize": options.quantize,
        "--dtype": dtype,
        _GLOBAL_BATCH: config.batch_sizes(team.size()).total,
        "--lr": rule.lr,
        "optimizer": config.optimizer.name.upper(),
        **settings,
        **config.optimizer.options,
        "gradient_clipping": config.gradient_clipping,
        "the schedule": _sample_schedule(config, rule.lr),
        "--schedule": options.schedule,
        "--warmup": options.warmup,
        "--weight-decay": options.weight_decay or None,
        "--eval-split": options.eval_split,
        DATA: dataset.checksum,
    }


def has_old_layout(job: dict[str, Any]) -> bool:
    """Whether the job trains the parameters that an earlier release chose: see `find_model`."""
    return job.get(_LAYOUT) is None


def changes(saved: dict[str, Any], job: dict[str, Any]) -> dict[str, str]:
    """A description of each difference, by its name."""
    if "--batch-size" in saved:  # from a release that knew only one rank
        saved = {**saved, _GLOBAL_BATCH: saved["--batch-size"] * saved["--accumulate"]}
    return {
        name: f"{name} was {_shown(saved.get(name))} and is {_shown(value)}"
        for name, value in job.items()
        if saved.get(name) != value
    }


def _shown(value: object) -> object:
    return "not given" if value is None else value


def require_same_on_all_ranks(job: dict[str, Any]) -> None:
    first, *others = team.exchange(job)
    with team.agreed():
        for rank, other in enumerate(others, 1):
            for name in (name for name in first if first[name] != other[name]):
                raise ConfigError(
                    f"The ranks have different jobs: {name} is {first[name]} on rank 0 and "
                    f"{other[name]} on rank {rank}. Give all the same command and the same files."
                )


def _sample_schedule(config: Config, rate: float) -> str:
    """Some rates of the schedule, at a fixed length so that --steps may change."""
    if config.schedule is None:
        return "off"
    schedule = _native.Schedule(config.schedule, [rate], 10**9)
    return "/".join(f"{schedule.rates(10**power + 1)[0]:.6g}" for power in range(6))


def checksum_of_base(model: Any, has_adapters: bool) -> str:
    """Identifies the base model by its weights: a folder may move, and a hub name may change."""
    weights = [p for p in model.parameters() if not (has_adapters and p.requires_grad)]
    if any(map(_is_packed, weights)):  # whose bytes may depend on the device
        marks = " ".join(storage_of(each).fingerprint or "" for each in weights)
        return f"{zlib.crc32(marks.encode()):08x}"
    rank, size = team.group().rank, team.size()
    parts = team.exchange([_chunk_checksums(storage_of(each)) for each in weights[rank::size]])
    crc = 0
    for index in range(len(weights)):
        crc = zlib.crc32(array("Q", parts[index % size][index // size]), crc)
    return f"{crc:08x}"


def _is_packed(weight: Any) -> bool:
    storage = storage_of(weight)
    return storage.holders() != storage.tiles or not weight.is_floating_point()


def _checksums_across_tiles(storage: Storage) -> Iterator[int]:
    """Those that the tensor's chunks would have without tiles."""
    step = storage.tiles[0].in_engine().chunk_bytes
    for begin in range(0, storage.size_bytes, _CHUNKS_AT_ONCE * step):
        part = View.flat(
            torch.uint8, min(_CHUNKS_AT_ONCE * step, storage.size_bytes - begin), begin
        )
        with storage.runtime.group.alone():
            data = storage.read(part).cpu()
        yield from map(_native.checksum, data.split(step))


def _chunk_checksums(storage: Storage) -> list[int]:
    storage.for_reading()
    if storage.is_tiled:
        return list(_checksums_across_tiles(storage))
    runtime, stored = storage.runtime, storage.in_engine()
    if runtime.group.size == 1:
        return _native.chunk_checksums(runtime.engine, stored)
    # The engine has the sums of a shard's chunks, which begin elsewhere than the whole tensor's.
    with runtime.group.alone():
        assert runtime.cache is not None
        (lease,) = runtime.cache.acquire([whole(storage.stored)], quietly=True)
    data, step = lease.bytes[: storage.size_bytes], stored.chunk_bytes
    return [_native.checksum(data[at : at + step].cpu()) for at in range(0, len(data), step)]
