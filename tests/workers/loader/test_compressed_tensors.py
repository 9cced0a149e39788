"""Checkpoints that the compressed-tensors package wrote, against its own decompression."""

import pytest
import torch

from tests.support.decoding import LIMITS, Job, random_prompt
from tests.support.logits import decode_logits, error_over_range, reference_logits
from tests.support.ranks import LocalRanks
from tests.support.tiny import save_byte_tokenizer, tiny_model
from truedraft_workers.loader.checkpoint import open_checkpoint
from truedraft_workers.loader.reader import ShardReader

pytestmark = pytest.mark.full


@torch.no_grad()
def save_compressed(model, folder, preset):
    """Rounds to the nearest, and leaves the model as the package decompresses it."""
    library = pytest.importorskip("compressed_tensors")
    quantization = library.quantization
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for module in filter(lambda each: hasattr(each, "quantization_scheme"), model.modules()):
        args, (rows, columns) = module.quantization_scheme.weights, module.weight.shape
        shape = module.weight_scale.shape
        down, across = shape if len(shape) == 2 else (1, 1)
        blocks = module.weight.view(down, rows // down, across, columns // across)
        low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
        if (factor := getattr(module, "weight_global_scale", None)) is not None:
            factor.copy_(quantization.utils.generate_gparam(low.min(), high.max()))
        scales, zeros = quantization.utils.calculate_qparams(low, high, args, factor)
        module.weight_scale.copy_(scales.view(shape))
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.copy_(zeros.view(shape))
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)


@pytest.mark.parametrize(
    "preset",
    [
        *("W4A16", "W4A16_ASYM", "W8A16", "W8A8", "W4A8"),
        *("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "MXFP4"),
    ],
)
def test_weights_and_logits(tmp_path, preset):
    sizes = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64, "num_hidden_layers": 1}
    model, plain = tiny_model(**sizes), tiny_model(**sizes).requires_grad_(False)
    save_compressed(model, tmp_path, preset)
    checkpoint = open_checkpoint(str(save_byte_tokenizer(tmp_path)))
    assert sum(bool(each.scales) for each in checkpoint.tensors.values()) == 7
    reader, theirs = ShardReader(checkpoint, 0, 1), model.state_dict()
    for name, weight in plain.named_parameters():
        # The package rounds the weights of 4-bit floats to bf16.
        ours, rounding = reader.tensor(name), 2**-8 if "FP4" in preset else 1e-6
        torch.testing.assert_close(ours, theirs[name].float(), rtol=rounding, atol=1e-7)
        weight.copy_(theirs[name])
    with LocalRanks(checkpoint, None, LIMITS, dtype="float32") as ranks:
        sequence, logits = decode_logits(ranks, Job(random_prompt(20, 0), 3))
    error = error_over_range(logits, reference_logits(plain, sequence, 3))
    assert error < (5e-3 if preset == "NVFP4" else 2e-5)
