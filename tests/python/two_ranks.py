"""Two gloo processes on the loopback interface."""

import datetime
import os
import pickle
import subprocess
import sys

from torch import distributed


def run_two_ranks(script, folder):
    """Runs `script RANK FOLDER` twice at once, and returns what each left in RANK.pickle."""
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [
        subprocess.Popen([sys.executable, script, rank, folder], env=os.environ | loopback)
        for rank in "01"
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in "01"]


def join_two_ranks(rank, folder):
    store = distributed.FileStore(str(folder / "store"), 2)
    timeout = datetime.timedelta(seconds=120)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
