"""Importing this keeps Overspill on the CPU, in this process and in those that it starts."""

import os

os.environ["OVERSPILL_DEVICE"] = "cpu"
