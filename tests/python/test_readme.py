"""The Python in the README and the checkpoints' page runs as it is written."""

import os
import re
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
