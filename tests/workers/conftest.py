import functools

import pytest
import torch

from tests.support.tiny import save_tiny, save_tiny_dflash
from truedraft_workers.loader.checkpoint import open_checkpoint


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`save_tiny` without the folder. It returns a checkpoint that tests share and never edit."""

    @functools.cache
    def make(*family, **options):
        return open_checkpoint(str(save_tiny(tmp_path_factory.mktemp("tiny"), *family, **options)))

    return make


@pytest.fixture(scope="session")
def tiny_dflash(tmp_path_factory):
    def make(target, **options):
        folder = save_tiny_dflash(tmp_path_factory.mktemp("dflash"), target.folder, **options)
        return open_checkpoint(str(folder))

    return make


@pytest.fixture(scope="module", autouse=True)
def _one_torch_thread():
    """Tiny references gain nothing from torch's threads, which spin on the ranks' cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
