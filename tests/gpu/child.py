"""Sets up the process in which Triton runs. Ray cannot be imported there."""

import os
import sys

import torch


def prepare(variables):
    os.environ.update(variables)
    sys.modules["ray"] = None
    torch.set_num_threads(1)
    if variables["TRITON_INTERPRET"] == "1":
        from tests.gpu import simulator

        simulator.install()
