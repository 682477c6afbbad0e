"""Runs exported tests on a release or a checkout, whose dependencies need not be installed.

python run_exported.py TARGET SCRIPT...
"""

import os
import runpy
import sys
import traceback

from kvcheck.targets import engine_of, load_target
from kvcheck.targets.loading.release import load_release

os.environ["TRITON_INTERPRET"] = "1"  # As a script does, before its own imports.
project = engine_of(sys.argv[1]).project
if project.name == "vllm":
    # It stands in for the platform and the plugins.
    load_target(sys.argv[1], "cpu")._modules.load("v1.executor.abstract")
else:
    from kvcheck.targets.sglang.scheduler.modules import Modules

    Modules(load_release(project, sys.argv[1]))  # It stands in for transformers.
for script in sys.argv[2:]:
    try:
        runpy.run_path(script, run_name="__main__")
    except Exception as error:
        traceback.print_exc()
        print(f"{type(error).__name__}: {error}".splitlines()[0])
