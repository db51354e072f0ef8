"""What runs on the GPU machine: installs Overspill, tests it and measures it.

The machine is x86-64, with Python 3.12, PyTorch 2.11, transformers 5.17, pip and psutil. The tests
need accelerate, PEFT, pytest, pytest-timeout and pytest-xdist; NF4 needs bitsandbytes, which is too
large to carry; Liger needs Triton; and TRL needs
aiohttp, pandas, pyarrow 21, requests and xxhash. DeepSpeed needs g++, Python's headers, einops,
msgpack, ninja, py-cpuinfo and setuptools, but no nvcc. A run needs no root, and installs nothing
into the machine's environment. The tree's python/ is laid over the wheel, so a Python file can be
corrected in the kit itself.

A part that fails or hangs costs only itself, unless it is `install` or `device`. The benchmark's
runs do not all fit into one run of the kit: its table names the rest, and --case runs them.
PYTEST_ADDOPTS passes flags to the tests. The results folder gets summary.txt (what was printed),
log.txt, trace.json.gz, and a .jsonl file each for the parts, machine, tests and benchmark.

To rehearse, use an environment of the kit's Python that has no editable install of Overspill:
    tests/fake_cuda/run other-venv/bin/python build/kit/run results --tiny

The runner never imports PyTorch, so that no fault of a GPU can reach it. `install`, `device`,
`machine` and `pytest_plugin` run inside the parts, each of which is a process of its own.
"""
