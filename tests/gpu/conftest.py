"""Triton decides on import whether it interprets, so each kind of test has a process of its own."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import pytest
import torch

from tests.gpu import child
from tests.gpu.checkpoints import save_pair

ON_GPUS = {"TRITON_INTERPRET": "0"}


@contextmanager
def _calls(**variables):
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, child.prepare, (variables,)) as pool:
        yield lambda function, *arguments, **options: pool.submit(
            function, *arguments, **options
        ).result()


@pytest.fixture(scope="session")
def interpreter():
    """Calls a function where `open_gpu` gives the simulator."""
    with _calls(TRITON_INTERPRET="1") as call:
        yield call


@pytest.fixture(scope="session")
def compiler(tmp_path_factory):
    with _calls(TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path_factory.mktemp("t"))) as call:
        yield call


@pytest.fixture(scope="session")
def gpu():
    if not torch.backends.cuda.is_built():
        pytest.skip("this build of torch is for CPUs")
    with _calls(**ON_GPUS) as call:
        if not call(torch.cuda.is_available):
            pytest.skip("torch finds no GPU")
        yield call


@pytest.fixture(params=["interpreter", "gpu"])
def device(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    """The folders of a tiny Llama and its DFlash drafter."""
    return save_pair(tmp_path_factory.mktemp("pair"))
