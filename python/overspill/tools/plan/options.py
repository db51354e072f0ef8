"""The flags of `overspill plan`."""

from collections.abc import Sequence
from dataclasses import dataclass

from overspill import _native
from overspill._native import ConfigError
from overspill.base.commands import Parser, flag_type, path
from overspill.finetune.options import MemoryFlags, Shape, StepFlags, add_flags, whole_number

_MOST_RANKS = 1 << 16

_speed = flag_type(
    lambda text: _native.parse_size(text.strip().lower().removesuffix("/s")),
    lambda speed: speed >= 100_000,  # a bare 3 or 3000 is not meant as bytes
    "a speed such as 3GB or 500MB/s",
)
_tflops = flag_type(float, lambda x: 1e-6 <= x <= 1e6, "a number such as 150 or 0.5")


@dataclass(frozen=True, kw_only=True)
class Options(Shape):
    json: bool
    ranks: int
    ranks_per_host: int | None
    disk_speed: int | None
    tflops: float | None
    network_speed: int | None
    link_speed: int | None

    @property
    def local_ranks(self) -> int:
        return self.ranks_per_host or self.ranks


def parse_options(arguments: Sequence[str]) -> Options:
    """Raises ConfigError for bad usage. --help prints and exits."""
    parser = Parser(
        prog="overspill plan",
        usage="%(prog)s MODEL [options]",
        description="Work out the RAM, disk, step time and drive wear of a run, from the model's "
        "config alone. It takes finetune's flags, and times this machine for some seconds.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the hub, a folder, or a model's config.json")
    add("--config", metavar="FILE", type=path, help="a DeepSpeed config file")
    add("--json", action="store_true", help="print one JSON object")
    add_flags(parser.add_argument_group("memory"), MemoryFlags)

    group = parser.add_argument_group("training")
    add_flags(group, StepFlags)
    ranks = whole_number(1, _MOST_RANKS)
    group.add_argument("--ranks", metavar="N", type=ranks, default=1, help="in all (default: 1)")
    group.add_argument("--ranks-per-host", metavar="N", type=ranks, help="(default: all on one)")

    add = parser.add_argument_group(
        "another machine", "Each takes the place of a timing."
    ).add_argument
    add("--disk-speed", metavar="SIZE", type=_speed, help="a second, of a host's drives: 6GB")
    add("--tflops", metavar="X", type=_tflops, help="that a GPU, or a host's cores, really reach")
    add("--network-speed", metavar="SIZE", type=_speed, help="a second, that each rank can send")
    add("--link-speed", metavar="SIZE", type=_speed, help="a second, to a GPU (default: 50GB)")

    options = Options(**vars(parser.parse_args(arguments)))
    if options.ranks % options.local_ranks:
        raise ConfigError(
            f"--ranks {options.ranks} is not a multiple of --ranks-per-host {options.local_ranks}. "
            "Change one of them."
        )
    return options
