"""Find a model's files, on disk or on the hub, and read them. Only reader.py and adapter.py import torch."""
