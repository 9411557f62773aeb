"""Numbers only: checkpoints, tokenizers, programs and the back ends that run them."""
