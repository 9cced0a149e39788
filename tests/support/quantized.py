"""Rewrites a checkpoint as AWQ, GPTQ, compressed-tensors or FP8, by rounding to the nearest."""

import re
import shutil
import zlib
from functools import partial

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

from tests.support.published import E2M1, fp8_codes, mxfp4_codes
from tests.support.tiny import edit_json

_LEFT_ALONE = r"embed|head|vis|\.gate\.|_gate\.|hc_"


def words(codes, bits):
    """Packs each row into int32, from the low bits."""
    codes = pad(codes, (0, -codes.shape[1] % (32 // bits))).numpy().astype(np.uint32)
    shifted = codes.reshape(len(codes), -1, 32 // bits) << np.arange(0, 32, bits, dtype=np.uint32)
    return torch.from_numpy(shifted.sum(2, dtype=np.uint32).view(np.int32))


def integers(weight, bits, size, symmetric, reordered=False, dtype=torch.float16):
    """Returns codes, scales, zero points, group indices and the weights that they stand for."""
    depth, top = weight.shape[1], (1 << bits) - 1
    groups = torch.arange(depth) // (size if size > 0 else depth)
    if reordered:
        seed = torch.Generator().manual_seed(zlib.crc32(weight[0].numpy().tobytes()))
        groups = groups[torch.randperm(depth, generator=seed)]
    members = [weight[:, groups == group] for group in range(groups.max() + 1)]
    scales = torch.stack([each.abs().amax(1) * 2 / top for each in members], dim=1).to(dtype)
    zeros = torch.full(scales.shape, 1 << bits - 1)
    if not symmetric:
        zeros += torch.arange(zeros.numel()).view_as(zeros) % 5 - 2
        zeros[1::7, 0], zeros[2::7, 0] = 0, top
    steps = scales.float()[:, groups]
    codes = ((weight / steps).round() + zeros[:, groups]).clamp(0, top).long()
    return codes, scales, zeros, groups.int(), (codes - zeros[:, groups]) * steps


def _awq(weight, size):
    codes, scales, zeros, _, exact = integers(weight, 4, size, False)
    outputs = torch.arange(len(weight)).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
    packed = {"qweight": words(codes[outputs].T, 4), "qzeros": words(zeros[outputs].T, 4)}
    return packed | {"scales": scales.T}, exact


def awq(size):
    config = {"bits": 4, "group_size": size, "version": "GEMM", "zero_point": True}
    return config | {"quant_method": "awq"}, partial(_awq, size=size)


def gptq(bits, size, *, sym=False, desc_act=False, writer="fields"):
    def encode(weight):
        codes, scales, zeros, groups, exact = integers(weight, bits, size, sym, desc_act)
        stored = words((zeros.T - int(writer == "fields")) % (1 << bits), bits)
        if writer == "words":
            stored = stored - (0x11111111 if bits == 4 else 0x01010101)
        packed = {"qweight": words(codes, bits).T, "qzeros": stored}
        return packed | {"scales": scales.T, "g_idx": groups}, exact

    config = {"bits": bits, "group_size": size, "sym": sym, "desc_act": desc_act}
    config["checkpoint_format"] = "gptq_v2" if writer == "v2" else "gptq"
    config["meta"] = {"quantizer": ["gptqmodel:4.2.5"]} if writer == "words" else None
    return config | {"quant_method": "gptq"}, encode


def compressed(container, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": None}
    config = {"format": container, "config_groups": {"group_0": group}, "ignore": ["lm_head"]}
    return config | {"quant_method": "compressed-tensors", "sparsity_config": {}}


def packed(bits, size, *, symmetric=True, actorder=None, dtype=torch.bfloat16):
    def encode(weight):
        codes, scales, zeros, groups, exact = integers(
            weight, bits, size, symmetric, actorder == "group", dtype
        )
        stored = {"weight_packed": words(codes, bits), "weight_scale": scales}
        stored["weight_shape"] = torch.tensor(weight.shape)
        if not symmetric:
            stored["weight_zero_point"] = words(zeros.T, bits).T
        return stored | ({"weight_g_idx": groups} if actorder == "group" else {}), exact

    weights = {"num_bits": bits, "group_size": size, "symmetric": symmetric, "actorder": actorder}
    return compressed("pack-quantized", **weights), encode


def _int8(weight):
    codes, scales, zeros, _, exact = integers(weight, 8, -1, False, dtype=torch.bfloat16)
    codes, zeros = ((each - 128).to(torch.int8) for each in (codes, zeros))
    stored = {"weight": codes, "weight_scale": scales, "weight_zero_point": zeros}
    return stored | {"input_scale": torch.ones(1)}, exact


def _fp8(weight, by_channel):
    scales = (weight.abs().amax(1, keepdim=True) if by_channel else weight.abs().max()) / 440
    codes = (weight / scales).to(torch.float8_e4m3fn)
    stored = {"weight": codes, "weight_scale": scales, "input_scale": torch.tensor(0.1)}
    return stored, codes.float() * scales


def _fp8_blocks(weight):
    return dict(zip(("weight", "weight_scale"), fp8_codes(weight, (32, 64)), strict=True)), weight


def _mxfp4(weight):
    codes, scales = (each.view(torch.uint8) for each in mxfp4_codes(weight))
    return {"weight_packed": codes, "weight_scale": scales}, weight


def _nvfp4(weight, names, power):
    blocks, factor = weight.unflatten(1, (-1, 16)), torch.tensor(2.0**-10)
    scales = (blocks.abs().amax(2, keepdim=True) / 6 / factor).to(torch.float8_e4m3fn)
    steps = scales.float() * factor
    codes = ((blocks / steps)[..., None] - E2M1).abs().argmin(3)
    pairs = codes.flatten(1).to(torch.uint8)
    stored = pairs[:, ::2] | pairs[:, 1::2] << 4, factor**power
    exact = (E2M1[codes] * steps).flatten(1)
    return dict(zip(names, stored, strict=True)) | {"weight_scale": scales[..., 0]}, exact


_floats = partial(compressed, type="float")
KINDS = {
    "awq": awq(128),
    "awq 32": awq(32),
    "gptq": gptq(4, 128, sym=True),
    "gptq 32": gptq(4, 32, sym=True),
    "gptq act-order": gptq(4, 64, desc_act=True),
    "gptq by words": gptq(4, 32, writer="words"),
    "gptq 8 by words": gptq(8, 128, desc_act=True, writer="words"),
    "gptq 8 symmetric": gptq(8, 64, sym=True),
    "gptq 8": gptq(8, 32),
    "gptq v2 by channel": gptq(4, -1, writer="v2"),
    "w4a16": packed(4, 32),
    "w4a16 asymmetric": packed(4, 128, symmetric=False, actorder="group"),
    "w8a16": packed(8, 64, actorder="weight"),
    "w8a16 by channel": packed(8, -1),
    "w8a8": (compressed("int-quantized", strategy="channel", symmetric=False), _int8),
    "fp8": (
        {"quant_method": "fp8", "activation_scheme": "static"},
        partial(_fp8, by_channel=False),
    ),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, partial(_fp8, by_channel=True)),
    "fp8 by channel": (
        _floats("float-quantized", strategy="channel"),
        partial(_fp8, by_channel=True),
    ),
    "fp8 blocks": (
        _floats("float-quantized", strategy="block", block_structure=[32, 64]),
        _fp8_blocks,
    ),
    "mxfp4": (_floats("mxfp4-pack-quantized", num_bits=4, group_size=32), _mxfp4),
    "nvfp4": (
        _floats("nvfp4-pack-quantized", num_bits=4, strategy="tensor_group", group_size=16),
        partial(_nvfp4, names=("weight_packed", "weight_global_scale"), power=-1),
    ),
    "modelopt nvfp4": (
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        partial(_nvfp4, names=("weight", "weight_scale_2"), power=1),
    ),
}


def save_quantized(source, folder, kind, *, left_alone=_LEFT_ALONE, others=None):
    """Returns the quantized checkpoint, and one of its weights in fp32.

    `others` gives encoders for the modules that have its keys in their names.
    """
    config, encode = KINDS[kind] if isinstance(kind, str) else kind
    stored, floats = {}, {}
    for name, tensor in load_file(source / "model.safetensors").items():
        fits = tensor.dim() == 2 and not any(size % 8 for size in tensor.shape)
        if fits and name.endswith(".weight") and not re.search(left_alone, name):
            own = next((each for key, each in (others or {}).items() if key in name), encode)
            parts, floats[name] = own(tensor.float())
            stored |= {name.removesuffix("weight") + part: each for part, each in parts.items()}
        else:
            stored[name] = floats[name] = tensor
    for own, tensors in (("quantized", stored), ("floats", floats)):
        shutil.copytree(source, folder / own)
        dense = {name: each.contiguous() for name, each in tensors.items()}
        save_file(dense, folder / own / "model.safetensors")
    edit_json(folder / "quantized" / "config.json", quantization_config=config)
    return folder / "quantized", folder / "floats"
