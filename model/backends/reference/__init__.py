"""Every op and the sampler in plain torch and float32, on any device: the oracle for the tuned back ends."""
