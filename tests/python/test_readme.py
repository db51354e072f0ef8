"""The README's Python runs as it is written."""

import os
import re
from pathlib import Path

import support


def test_the_examples_run(tmp_path):
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    assert len(examples) == 2
    # The scratch folder moves out of the user's cache; the downloaded models stay where they are.
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    environment = {
        "HF_HOME": str(cache / "huggingface"),
        **os.environ,
        "XDG_CACHE_HOME": str(tmp_path),
    }
    result = support.run_python("\n".join(examples), env=environment)
    assert "'bytes_written'" in result.stdout
