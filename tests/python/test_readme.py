"""The Python in the README and in the manual runs as it is written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import support


@pytest.mark.parametrize(
    ("page", "count", "printed"),
    [("README.md", 2, "'bytes_written'"), ("docs/checkpoints.md", 3, "first run/global_step20")],
)
def test_the_examples_run(page, count, printed, tmp_path):
    text = (Path(__file__).parents[2] / page).read_text()
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert len(examples) == count
    # The scratch folder moves out of the user's cache; the downloaded models stay where they are.
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    environment = {
        "HF_HOME": str(cache / "huggingface"),
        **os.environ,
        "XDG_CACHE_HOME": str(tmp_path),
    }
    result = support.run_python("\n".join(examples), env=environment, cwd=tmp_path)
    assert printed in result.stdout


def test_the_example_for_ranks_runs_under_torchrun(tmp_path):
    text = (Path(__file__).parents[2] / "docs/ranks.md").read_text()
    (tmp_path / "train.py").write_text(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1])
    command = re.search(r"```sh\n(torchrun .*)\n```", text)[1].split()
    result = subprocess.run(
        [Path(sys.executable).with_name(command[0]), *command[1:]],
        env={**os.environ, "XDG_CACHE_HOME": str(tmp_path)},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    assert (result.returncode, result.stdout) == (0, "Trained on 2 ranks.\n"), result.stderr
    assert (tmp_path / "run/latest").read_text() == "global_step10"
