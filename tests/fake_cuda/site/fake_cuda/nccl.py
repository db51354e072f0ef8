"""The back end named "nccl". ../../collectives.cc gives it CUDA's tensors and streams."""

import datetime
import types

from torch._C import _distributed_c10d as c10d


class ProcessGroupNCCL(c10d.ProcessGroupGloo):
    Options = types.SimpleNamespace

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, options._timeout)


def install():
    c10d.ProcessGroupNCCL = ProcessGroupNCCL
    c10d._DEFAULT_PG_NCCL_TIMEOUT = datetime.timedelta(minutes=10)
