"""Quantized copies of the tiny models. compressed-tensors and transformers write their own formats.

A quantizer has `settings`, for config.json. Called on a matrix, it gives the tensors to store, by suffix, and the
float32 matrix that they stand for.
"""

import re

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

from .models import edited, tiny

PROJECTIONS = r".*(_proj|\.w[123]|c_attn|c_fc|query_key_value|\.dense\w*)"


def quantized(name, folder, quantizer, modules=PROJECTIONS):
    """Two folders: the quantized model, and a plain one with the same values."""
    shards = sorted(tiny(name).glob("*.safetensors"))
    plain = {key: tensor for shard in shards for key, tensor in load_file(shard).items()}
    stored = dict(plain)
    for key in list(plain):
        module = key.removesuffix(".weight")
        if module == key or not re.fullmatch(modules, module) or "vision" in module:
            continue
        is_conv1d = name == "gpt2"
        matrix = stored.pop(key)
        own = quantizer[module] if isinstance(quantizer, ByModule) else quantizer
        tensors, values = own(matrix.T if is_conv1d else matrix)
        stored |= {f"{module}.{suffix}": tensor for suffix, tensor in tensors.items()}
        plain[key] = values.T if is_conv1d else values
    return (
        saved(name, folder / "quantized", stored, quantization_config=quantizer.settings),
        saved(name, folder / "plain", plain),
    )


def saved(name, folder, tensors, **config):
    for shard in edited(tiny(name), folder, **config).glob("model*.safetensors*"):
        shard.unlink()
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def rewrite(folder, changes):
    """Replace tensors, by name. None removes one."""
    path = folder / "model.safetensors"
    tensors = load_file(path) | changes
    save_file({key: tensor.clone() for key, tensor in tensors.items() if tensor is not None}, path)


class ByModule:
    """Several quantizers, each for the modules whose names hold its key."""

    def __init__(self, settings, quantizers):
        self.settings = settings
        self.quantizers = quantizers

    def __getitem__(self, module):
        return next(quantizer for word, quantizer in self.quantizers.items() if word in module)


def pack(codes, bits):
    """Each row as one long number, the first code lowest, cut into int32s."""
    num_bytes = 4 * -(-codes.shape[1] * bits // 32)
    numbers = [sum(code << bits * index for index, code in enumerate(row)) for row in codes.tolist()]
    stream = bytearray(b"".join(number.to_bytes(num_bytes, "little") for number in numbers))
    return torch.frombuffer(stream, dtype=torch.int32).view(len(codes), -1)


def round_groups(matrix, groups, bits, symmetric):
    """Codes, float16 scales, zero points and values. `groups` has each input's group."""
    top = 2**bits - 1
    largest = torch.stack([matrix[:, groups == group].abs().amax(1) for group in groups.unique()], dim=1)
    scales = (2 * largest / top).half()
    zeros = torch.full(scales.shape, 2 ** (bits - 1))
    if not symmetric:
        zeros += torch.randint(-1, 2, scales.shape, generator=torch.Generator().manual_seed(0))
        zeros[0, 0], zeros[-1, -1] = 0, top
    codes = ((matrix / scales[:, groups]).round().long() + zeros[:, groups]).clamp(0, top)
    return codes, scales, zeros, (codes - zeros[:, groups]) * scales[:, groups].float()


class Gptq:
    def __init__(self, bits=4, group_size=32, sym=True, desc_act=False, **settings):
        own = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
        self.settings = {"quant_method": "gptq"} | own | settings

    def __call__(self, matrix):
        settings, depth = self.settings, matrix.shape[1]
        bits = settings["bits"]
        groups = torch.arange(depth) // (depth if settings["group_size"] == -1 else settings["group_size"])
        if settings["desc_act"] and not settings.get("static_groups"):
            groups = groups[torch.randperm(depth, generator=torch.Generator().manual_seed(0))]
        codes, scales, zeros, values = round_groups(matrix, groups, bits, settings["sym"])
        if "gptq_v2" not in settings.values():
            zeros = (zeros - 1) % 2**bits
        packed = {"qweight": pack(codes, bits).T, "qzeros": pack(zeros.T, bits)}
        return packed | {"scales": scales.T, "g_idx": groups.int()}, values


class Awq:
    def __init__(self, group_size=32, zero_point=True):
        self.settings = {"quant_method": "awq", "version": "GEMM", "group_size": group_size, "zero_point": zero_point}

    def __call__(self, matrix):
        groups = torch.arange(matrix.shape[1]) // self.settings["group_size"]
        codes, scales, zeros, values = round_groups(matrix, groups, 4, symmetric=not self.settings["zero_point"])
        return {"qweight": self.pack(codes.T), "qzeros": self.pack(zeros.T), "scales": scales.T}, values

    @staticmethod
    def pack(codes):
        eights = pad(codes, (0, -codes.shape[1] % 8)).unflatten(1, (-1, 8))
        return pack(torch.cat([eights[..., 0::2], eights[..., 1::2]], dim=2).flatten(1), bits=4)


class CompressedTensors:
    def __init__(self, format, scale_dtype=torch.bfloat16, **weights):
        self.format = format
        self.scale_dtype = scale_dtype
        self.group = {"targets": ["Linear"], "weights": weights, "format": format}
        self.settings = {"quant_method": "compressed-tensors", "config_groups": {"group_0": self.group}}
        self.settings |= {"format": format, "ignore": ["lm_head"]}

    def __call__(self, matrix):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationScheme

        scheme = QuantizationScheme(**self.group)
        compressor = BaseCompressor.get_value_from_registry(self.format)
        scales, zeros = calibrate(matrix, scheme.weights)
        given = {"weight": matrix, "weight_scale": scales.to(self.scale_dtype), "weight_zero_point": zeros}
        tensors = compressor.compress(given, scheme)
        widened = tensors | {"weight_scale": tensors["weight_scale"].float()}  # it multiplies in the scales' dtype
        return tensors, compressor.decompress(widened, scheme)["weight"]


def calibrate(matrix, weights):
    """Scales and zero points, from the range of each block that shares them."""
    from compressed_tensors.quantization.utils import calculate_qparams

    width, depth = matrix.shape
    blocks = {"tensor": (width, depth), "channel": (1, depth), "group": (1, weights.group_size)}
    rows, columns = weights.block_structure or blocks[weights.strategy]
    padded = pad(matrix, (0, -depth % columns, 0, -width % rows))
    by_block = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    least, most = by_block.amin((1, 3)), by_block.amax((1, 3))
    if weights.strategy == "tensor":
        least, most = least[0], most[0]
    return calculate_qparams(least, most, weights)


class BlockFp8:
    def __init__(self, **settings):
        self.quantization_config = transformers.FineGrainedFP8Config(**settings)
        self.settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"} | settings

    def __call__(self, matrix):
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

        stored = Fp8Quantize(self).convert({"module.weight": matrix})
        tensors = {key.removeprefix("module."): tensor for key, tensor in stored.items()}
        widened = tensors | {"weight_scale_inv": tensors["weight_scale_inv"].float()}
        return tensors, Fp8Dequantize(self).convert(widened)["weight"]
