"""The vision towers through the Triton back end."""

import numpy as np
import pytest

from tests.support.tiny_vision import as_bytes, encode, random_image, save_tiny_vision
from truedraft_workers.loader.checkpoint import open_checkpoint

pytestmark = pytest.mark.full


@pytest.mark.parametrize("family", ["gemma3", "muse_glimmer", "dots3_note"])
def test_it_has_the_cpu_s_embeddings_in_chunks_of_any_size(device, tmp_path, family):
    checkpoint = open_checkpoint(str(save_tiny_vision(tmp_path, family)))
    images = [random_image(family, 2, 3)]
    exact = device(encode, checkpoint, images, gpu=0, dtype="float32")
    np.testing.assert_allclose(exact[0], encode(checkpoint, images, dtype="float32")[0], atol=1e-4)
    if family == "muse_glimmer":
        whole, pieces = (device(encode, checkpoint, images, gpu=0, chunk=n) for n in (24, 16))
        assert as_bytes(whole) == as_bytes(pieces)
