"""A step's Batch as one run of int32 words for the card, and its Result as another coming back."""

import numpy as np

from ...batch import MAX_BIASES, MAX_TOP_LOGPROBS, SAMPLING, Batch, Capacity, Result

# `biases` and `mask` are offsets from the first block; 0 means no mask. A negative row pads the bucket.
SAMPLE = np.dtype([(name, "i4") for name in ("row", "target", "num_biases", "biases", "mask")] + SAMPLING.descr)
RESULT = np.dtype(
    [
        ("token", "i4"),
        ("logprob", "f4"),
        ("top_tokens", "i4", MAX_TOP_LOGPROBS),
        ("top_logprobs", "f4", MAX_TOP_LOGPROBS),
    ]
)


class Layout:
    """Fixed places, which graphs can rely on. The part whose size varies is last."""

    def __init__(self, capacity: Capacity, vocab_size: int) -> None:
        rows, samples = -(-capacity.max_rows // 4) * 4, capacity.max_samples
        varying = -(-capacity.max_context // capacity.block_size) + 2 * MAX_BIASES + -(-vocab_size // 32)
        sizes = {
            "tokens": rows,
            "positions": rows,
            "tables": rows,
            "input_lengths": rows,
            "sample_rows": -(-samples // 4) * 4,
        }
        self.parts: dict[str, slice] = {}
        self.size = 0
        for name, size in (sizes | {"samples": samples * SAMPLE.itemsize // 4, "blocks": samples * varying}).items():
            self.parts[name] = slice(self.size, self.size + size)
            self.size += size


class Stage:
    """Host memory for one step."""

    def __init__(self, layout: Layout, words: np.ndarray, results: np.ndarray, vector_width: int = 0) -> None:
        """With a `vector_width`, the results are an encoder's vectors."""
        parts = (words[part] for part in layout.parts.values())
        self.tokens, self.positions, self.tables, self.input_lengths, self.sample_rows, samples, self.blocks = parts
        self.samples = samples.reshape(-1, SAMPLE.itemsize // 4)
        self.fixed_size = layout.parts["blocks"].start
        self.vectors = results.view(np.float32)[:, :vector_width] if vector_width else None
        self.results = [results.view(RESULT)[:, 0][name] for name in RESULT.names or () if not vector_width]

    def write(self, batch: Batch, bucket: int) -> int:
        """Pad the batch to `bucket` rows, and return how many words must go to the card."""
        rows, count, used = len(batch.tokens), len(batch.sample_rows), len(batch.block_tables)
        self.tokens[:rows], self.positions[:rows], self.tables[:rows] = (
            batch.tokens,
            batch.positions,
            batch.table_starts,
        )
        self.positions[rows:bucket] = -1
        if batch.input_lengths is not None:
            self.input_lengths[:rows] = batch.input_lengths
        self.sample_rows[:count], self.blocks[:used] = batch.sample_rows, batch.block_tables
        samples = self.samples
        samples[:count, 0], samples[:count, 1], samples[:count, 2:5] = batch.sample_rows, batch.targets, 0
        samples[:count, 5:] = batch.sampling.view(np.int32).reshape(count, SAMPLING.itemsize // 4)
        samples[count:bucket, 0] = -1
        for index, bias in batch.biases.items():
            samples[index, 2:4] = len(bias.tokens), used
            used = self._append(self._append(used, bias.tokens), bias.values.view(np.int32))
        for index, mask in batch.masks.items():
            samples[index, 4] = used
            used = self._append(used, mask)
        return self.fixed_size + used

    def read(self, count: int) -> Result:
        if self.vectors is not None:
            return Result.of_vectors(self.vectors[:count])
        return Result(*[column[:count] for column in self.results])

    def _append(self, used: int, words: np.ndarray) -> int:
        self.blocks[used : used + len(words)] = words
        return used + len(words)
