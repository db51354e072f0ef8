"""Has real DeepSpeed run examples/deepspeed_loop.py, changed only in its import.

usage: python record_loop.py [PRECISION RANKS]

Without arguments it rewrites loop.json. With them it prints that one run as JSON. It needs the
`bench` extra.
"""

import importlib.metadata
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLE = Path(__file__).resolve().parents[3] / "examples/deepspeed_loop.py"


def write_config(precision, folder):
    config = json.loads(EXAMPLE.with_suffix(".json").read_text())
    path = Path(folder, "config.json")
    path.write_text(json.dumps({**config, "bf16": {"enabled": precision == "bf16"}}))
    return path


def figures(output):
    """Each step's loss, gradient norm and learning rate."""
    rows = re.findall(r"^step \d+ loss (\S+) norm (\S+) lr (\S+)$", output, re.MULTILINE)
    return [list(map(float, row)) for row in rows]


def under_deepspeed(precision, ranks):
    script = EXAMPLE.read_text().replace("import overspill as deepspeed", "import deepspeed")
    assert "overspill" not in script
    programs = Path(sys.executable).parent
    variables = {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(script)
        command = [programs / "torchrun", "--standalone", f"--nproc-per-node={ranks}", "train.py"]
        result = subprocess.run(
            [*command, "--deepspeed_config", write_config(precision, folder)],
            cwd=folder,
            env={**os.environ, **variables, "PATH": f"{programs}:{os.environ['PATH']}"},  # ninja
            capture_output=True,
            text=True,
            check=False,
        )
        assert result.returncode == 0, result.stderr
        assert any(Path(folder).glob("zero_stage_3/*params/*/*.swp")), "no weight went to the disk"
    return figures(result.stdout)


def main():
    if sys.argv[1:]:
        print(json.dumps(under_deepspeed(sys.argv[1], int(sys.argv[2]))))
        return
    record = {
        "command": "python tests/data/deepspeed/record_loop.py",
        **{name: importlib.metadata.version(name) for name in ("deepspeed", "torch")},
        **{f"{p} on {n}": under_deepspeed(p, n) for p in ("fp32", "bf16") for n in (1, 2)},
    }
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in record.items())
    Path(__file__).with_name("loop.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
