"""Takes back what python.in set, so that children other than Python keep their leak checks."""

import os
import sys

if launcher := os.environ.pop("SANITIZED_PYTHON", None):
    sys.executable = os.path.abspath(launcher)
    del os.environ["LD_PRELOAD"]
    os.environ["ASAN_OPTIONS"] = os.environ["ASAN_OPTIONS"].replace(":detect_leaks=0", "")
