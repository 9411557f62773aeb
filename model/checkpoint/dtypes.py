"""The types of plain tensors, by the names that both safetensors and GGUF give them."""

import torch

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
