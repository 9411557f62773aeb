"""Find a model's files, on disk or on the hub, and read them. Only what reads tensors imports torch."""
