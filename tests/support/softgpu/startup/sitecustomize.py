"""Python imports this as it starts, since `Machine.environment` puts its folder first on PYTHONPATH."""

import importlib.machinery
import runpy
import sys
from pathlib import Path

from tests.support.softgpu import imports

imports.watch()

# This module hides any other of its name, such as the one that hands a test's rank to the fork server.
_elsewhere = [each for each in sys.path if Path(each) != Path(__file__).parent]
if (_hidden := importlib.machinery.PathFinder.find_spec("sitecustomize", _elsewhere)) and _hidden.origin:
    runpy.run_path(_hidden.origin)
