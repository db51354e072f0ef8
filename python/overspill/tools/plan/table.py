"""A plan, for a person to read."""

from collections.abc import Iterator
from typing import Any

from overspill._native import format_size
from overspill.base import wear

_MIB = 1 << 20


def table_of(plan: dict[str, Any]) -> str:
    ranks, hosts = plan["ranks"], plan["ranks"] // plan["ranks_per_host"]
    lines = [
        f"{plan['model']}: {plan['trained_parameters']:,} of {plan['parameters']:,} parameters "
        f"trained, in {plan['dtype']} on {plan['device']}, "
        f"{plan['tokens_per_step']:,} tokens a step"
        + (", interleaved" if plan["accumulation"] == "interleaved" else "")
    ]
    if ranks > 1:
        where = f"{hosts} hosts, with figures for each" if hosts > 1 else "one host"
        lines.append(f"{ranks} ranks on {where}.")
    lines.append("")
    lines += [f"{name:<26}{value:>11}  {remark}".rstrip() for name, value, remark in _rows(plan)]
    return "\n".join([*lines, *(f"\nNote: {note}" for note in plan["notes"])])


def _rows(plan: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    """Each row's name, value and remark."""

    def size(name: str) -> str:
        return format_size(plan[f"{name}_bytes"])

    yield "Training state", size("state"), "weights, gradients and optimizer state"
    least = f"{plan['least_memory_bytes'] // _MIB} MiB"  # exact, so that it can be typed in
    yield "Least --memory", least, f"nothing spills from {size('memory_to_hold_all')}"
    yield "Planned --memory", size("memory"), ""
    remark = "roughly, for each rank; they and PyTorch are outside the budget"
    yield "Activations", size("activation"), remark
    remark = "more, in a script of your own; finetune does without them"
    yield "Whole logits", size("whole_logits"), remark
    remark = f"a checkpoint takes {size('checkpoint')} more, the saved model {size('saved')}"
    yield "Disk space", size("disk"), remark
    if plan["in_place_bytes"]:
        yield "Read in place", size("in_place"), "from the model's own files, with no copy"
    yield "Read in a step", format_size(plan["read_bytes_per_step"]), ""
    yield "Written in a step", format_size(plan["written_bytes_per_step"]), ""
    if plan["device"] == "cuda":
        remark = f"for each GPU, on which {size('gpu_state')} of the state stay"
        yield "Copied in a step", format_size(plan["link_bytes_per_step"]), remark
    if plan["ranks"] > 1:
        remark = f"by each rank, in {_time(plan['network_seconds'])}"
        yield "Sent in a step", format_size(plan["sent_bytes_per_step"]), remark

    seconds, hiding = plan["step_seconds"], plan["tokens_to_hide_disk"]
    disk, compute = _time(plan["disk_seconds"]), _time(plan["compute_seconds"])
    remark = f"alone, the disk takes {disk} and the arithmetic {compute}"
    yield "Time of a step", _time(seconds), remark
    if plan["device"] == "cuda":
        link, host = _time(plan["link_seconds"]), _time(plan["host_seconds"])
        remark = f"of that time; alone, the link takes {link} and the host {host}"
        yield "The GPU works for", f"{plan['gpu_seconds'] / seconds:.0%}", remark
    yield "Tokens a second", _three_digits(plan["tokens_per_step"] / seconds), ""
    remark = f"a step, or {plan['micro_batches_to_hide_disk']:,} interleaved micro-batches"
    remark = remark if hiding else "nothing spills"
    yield "Tokens that hide the disk", f"{hiding:,}", remark
    daily = f"{_three_digits(plan['written_terabytes_per_day'])} TB"
    yield "Written in a day", daily, "compare the drives' rated endurance (TBW)"
    if (steps := plan["steps_in_drive_life"]) is not None:
        yield "Steps in a drive's life", f"{steps:,}", f"for {wear.DRIVE}"


def _three_digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _time(seconds: float) -> str:
    return f"{_three_digits(seconds)} s"
