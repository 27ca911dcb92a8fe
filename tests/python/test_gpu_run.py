"""tools/gpu_run.sh must reach every Python test. tests/cpp/gpu_steps.cmake checks the C++ ones."""

import json
import re
import subprocess
from pathlib import Path

from processes import run_python

ROOT = Path(__file__).parents[2]

# Collects the suite as a Hopper machine would, without the packages that such a machine most often
# lacks. It prints each test's id and group.
COLLECT = f"""
import json, sys, pytest, torch
from tilewright import _core

sys.modules.update(dict.fromkeys(["compressed_tensors", "gguf", "torchao"]))
sys.path.insert(0, {str(ROOT / "tests/python")!r})
_core.gpu_info = lambda: {{"gpus": [{{"index": 0, "tiers": ["portable", "hopper"]}}]}}
real, torch.version.cuda = torch.version.cuda, "13.0"
import backends
torch.version.cuda = real
from gpu_groups import group_of

class Report:
    def pytest_collection_finish(self, session):
        print(json.dumps({{test.nodeid: group_of(test) for test in session.items}}))

options = ["--collect-only", "-qq", "--assert=plain", "-p", "no:cacheprovider", sys.path[0]]
sys.exit(pytest.main(options, [Report()]))
"""


def test_its_steps_run_every_group_and_hide_the_gpu_from_no_test_that_names_it():
    steps = subprocess.check_output([ROOT / "tools/gpu_run.sh", "--list"], text=True).splitlines()
    whole_groups = [re.search(r" --group=(\S+)", step) for step in steps if " -k " not in step]

    done = run_python(COLLECT, TILEWRIGHT_SKIP_MISSING="1")
    assert done.returncode == 0, done.stdout + done.stderr
    groups = json.loads(next(line for line in done.stdout.splitlines() if line.startswith("{")))
    assert sorted(match[1] for match in whole_groups if match) == sorted(set(groups.values()))

    on_host = [name for name, group in groups.items() if group == "host"]
    assert [name for name in on_host if re.search(r"[\[-]cuda[\]-]", name)] == []
    assert {groups[name] for name in groups if "test_loss_scaling" in name} == {"host", "layers"}
