"""GGUF files, read as the transformers checkpoints that they were converted from.

Only `checkpoint` and `blocks` import torch.
"""
