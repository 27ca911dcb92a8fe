"""Runs Python code in a separate process."""

import os
import subprocess
import sys


def run_python(code, **environment):
    """In a fresh process, for what happens only once in each."""
    command = [sys.executable, "-c", code]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
