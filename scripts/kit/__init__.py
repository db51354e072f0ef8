"""What runs on the GPU machine: installs Overspill, tests it and measures it. See docs/gpu-kit.md.

The runner never imports PyTorch, so that no fault of a GPU can reach it. `install`, `device`,
`machine` and `pytest_plugin` run inside the parts, each of which is a process of its own.
"""
