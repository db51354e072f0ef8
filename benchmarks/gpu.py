"""Steps on a GPU with the state on disk, beside DeepSpeed, and PyTorch with all on the GPU."""

import contextlib
import functools
import subprocess
import sys

from results import BUDGETS, Findings, Options, Row, check_losses, take_turns
from training import traffic_of, warmed_up
from workloads import Workload

_TOKENS = (512, 8192)
_DEVICE_MEMORY = "1GiB"  # a quarter of the weights


def _gpu_count() -> int:
    """In a process of its own, so that this one takes no room on a GPU."""
    program = "import torch; print(torch.cuda.device_count())"
    return int(subprocess.check_output([sys.executable, "-c", program]))


def beside_peers(options: Options) -> Findings:
    found, gpus = Findings(), _gpu_count()
    if gpus == 0:
        print("gpu: skipped, as PyTorch finds no GPU.", file=sys.stderr)
    for ranks in sorted({1, gpus}) if gpus else ():
        on_gpu = functools.partial(
            Workload, model="1B", folder=options.folder, device="cuda", ranks=ranks
        )
        memory = BUDGETS["1B"] if ranks == 1 else f"{512 * ranks}MiB"
        workloads = {
            "Overspill": on_gpu("overspill", memory=memory, device_memory=_DEVICE_MEMORY),
            "DeepSpeed": on_gpu("deepspeed-fastest"),
            **({"PyTorch": on_gpu("pytorch")} if ranks == 1 else {}),
        }
        with contextlib.ExitStack() as stack:
            trainers = {name: warmed_up(stack, each) for name, each in workloads.items()}
            for tokens in _TOKENS:
                seconds = {
                    name: found.median(f"{name}/{ranks}/{tokens}", values)
                    for name, values in take_turns(trainers, tokens, options.rounds).items()
                }
                own, stats = seconds.pop("Overspill"), trainers["Overspill"].steps[-1].stats
                for name, theirs in seconds.items():
                    work = f"1B, {ranks} GPU(s) of {tokens} tokens: speed over {name}'s"
                    measured = f"{own:.2f} s, {stats['tflops']:.1f} TFLOPS; {name} {theirs:.2f} s"
                    target = 2 if name == "DeepSpeed" else None
                    found.rows.append(Row(work, measured, theirs / own, at_least=target))
            check_losses(*trainers.values())
            traffic_of(trainers["Overspill"])
    return found
