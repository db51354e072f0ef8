import os

# Two test processes share two cores; more threads than that only spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
