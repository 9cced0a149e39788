"""Sets up the process in which Triton runs. Ray cannot be imported there."""

import importlib
import os
import sys

import torch


def prepare(variables):
    os.environ.update(variables)
    sys.modules["ray"] = None
    torch.set_num_threads(1)
    # Triton is optional, so a rank must import without it.
    sys.modules["triton"] = None
    importlib.import_module("truedraft_workers.worker.rank")
    del sys.modules["triton"]
    if variables["TRITON_INTERPRET"] == "1":
        from tests.gpu import simulator

        simulator.install()
