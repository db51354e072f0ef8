"""Python imports this as it starts. It may be any release of Python, with or without Overspill."""

import importlib.machinery
import importlib.util
import os
import sys


def _run_the_one_that_this_hides() -> None:
    others = [each for each in sys.path if each != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec(__name__, others)
    if spec is not None and spec.loader is not None:
        sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


_run_the_one_that_this_hides()
if importlib.util.find_spec("overspill") is not None:
    importlib.import_module("overspill.tools.run").install()
