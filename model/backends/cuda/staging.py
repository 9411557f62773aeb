"""A step's Batch as one run of int32 words for the card, and its Result as another coming back."""

import numpy as np

from ...arithmetic import ceil_div, round_up
from ...batch import MAX_BIASES, MAX_TOP_LOGPROBS, SAMPLING, Batch, Capacity, Result
from .tasks import NUM_PARTIALS, TASK, TASK_RANGE, TaskPlanner

WORD = 4  # bytes
ALIGNMENT = 4  # words: Triton compiles wider loads for a pointer that it knows is aligned

SAMPLE = np.dtype(
    [
        ("row", "i4"),  # negative if the sample only pads the bucket
        ("target", "i4"),
        ("num_biases", "i4"),
        ("biases_at", "i4"),  # its tokens and then its values, in words from the start of the block tables
        ("mask_at", "i4"),  # likewise; 0 for no mask
        ("settings", SAMPLING),
    ]
)
RESULT = np.dtype(
    [
        ("token", "i4"),
        ("logprob", "f4"),
        ("top_tokens", "i4", MAX_TOP_LOGPROBS),
        ("top_logprobs", "f4", MAX_TOP_LOGPROBS),
    ]
)


def words_in(record: np.dtype) -> int:
    return record.itemsize // WORD


def word_of(record: np.dtype, *path: str) -> int:
    """Where a field lies in a record, or a field of that field."""
    offset = 0
    for name in path:
        assert record.fields
        record, own_offset, *_ = record.fields[name]
        offset += own_offset
    return offset // WORD


class Layout:
    """Fixed places, which graphs can rely on. The part whose size varies is last."""

    def __init__(self, capacity: Capacity, vocab_size: int, attends_on_samples: bool = False) -> None:
        table_size = ceil_div(capacity.max_context, capacity.block_size)
        mask_size = ceil_div(vocab_size, 32)
        tasks_size = (capacity.max_rows + NUM_PARTIALS) * words_in(TASK)
        num_tables = 2 if capacity.window else 1
        self.attends_on_samples = attends_on_samples
        tasks_size *= 2 if attends_on_samples else 1
        sizes = {
            "tokens": capacity.max_rows,
            "positions": capacity.max_rows,
            "table_starts": capacity.max_rows,
            "input_lengths": capacity.max_rows,
            "sample_rows": capacity.max_samples,
            "samples": capacity.max_samples * words_in(SAMPLE),
            "narrow_tasks": words_in(TASK_RANGE),
            "wide_tasks": words_in(TASK_RANGE),
            # For attention on the sampled rows alone
            "sample_positions": capacity.max_samples if attends_on_samples else 0,
            "sample_narrow_tasks": words_in(TASK_RANGE),
            "sample_wide_tasks": words_in(TASK_RANGE),
            # For recurrent layers
            "sequence_starts": capacity.max_samples + 1 if capacity.num_states else 0,
            "state_sources": capacity.max_samples if capacity.num_states else 0,
            "state_targets": capacity.max_rows if capacity.num_states else 0,
            "window_tables_at": 1 if capacity.window else 0,  # in words from the start of the block tables
            "block_tables": capacity.max_samples * (num_tables * table_size + 2 * MAX_BIASES + mask_size) + tasks_size,
        }
        self.parts: dict[str, slice] = {}
        self.size = 0
        for name, size in sizes.items():
            self.parts[name] = slice(self.size, self.size + size)
            self.size += round_up(size, ALIGNMENT)


class Stage:
    """Host memory for one step."""

    def __init__(self, layout: Layout, words: np.ndarray, results: np.ndarray, vector_width: int = 0) -> None:
        """With a `vector_width`, the results are an encoder's vectors."""
        self.parts = parts = {name: words[part] for name, part in layout.parts.items()}
        self.tokens = parts["tokens"]
        self.positions = parts["positions"]
        self.table_starts = parts["table_starts"]
        self.input_lengths = parts["input_lengths"]
        self.sample_rows = parts["sample_rows"]
        self.task_ranges = {name: part.view(TASK_RANGE) for name, part in parts.items() if name.endswith("_tasks")}
        self.attends_on_samples = layout.attends_on_samples
        self.block_tables = parts["block_tables"]
        self.fixed_size = layout.parts["block_tables"].start
        samples = parts["samples"].view(SAMPLE)
        self.samples = {name: samples[name] for name in SAMPLE.names or ()}
        self.settings_bytes = samples["settings"].view(f"V{SAMPLING.itemsize}")  # numpy copies fields one by one

        self.vectors = results.view(np.float32)[:, :vector_width] if vector_width else None
        if not vector_width:
            records = results.view(RESULT)[:, 0]
            self.result = Result(records["token"], records["logprob"], records["top_tokens"], records["top_logprobs"])

    def write(self, batch: Batch, bucket: int, planner: TaskPlanner) -> int:
        """Pad the batch to `bucket` rows, and return how many words must go to the card."""
        num_rows = len(batch.tokens)
        self.tokens[:num_rows] = batch.tokens
        self.positions[:num_rows] = batch.positions
        self.positions[num_rows:bucket] = -1
        self.table_starts[:num_rows] = batch.table_starts
        if batch.input_lengths is not None:
            self.input_lengths[:num_rows] = batch.input_lengths

        count = len(batch.sample_rows)
        samples = self.samples
        self.sample_rows[:count] = batch.sample_rows
        samples["row"][:count] = batch.sample_rows
        samples["row"][count:bucket] = -1
        samples["target"][:count] = batch.targets
        samples["num_biases"][:count] = 0
        samples["mask_at"][:count] = 0
        self.settings_bytes[:count] = batch.sampling.view(self.settings_bytes.dtype)

        used = self._append(0, batch.block_tables)
        if len(self.parts["window_tables_at"]):
            self.parts["window_tables_at"][0] = used
            used = self._append(used, batch.tables(slides=True))
        used = self._append_tasks(used, "", *planner.plan(batch, bucket))
        if self.attends_on_samples:
            sampled = batch.of_samples()
            self.parts["sample_positions"][:count] = sampled.positions
            self.parts["sample_positions"][count:bucket] = -1
            used = self._append_tasks(used, "sample_", *planner.plan(sampled, min(bucket, len(self.sample_rows))))
        if len(self.parts["state_targets"]):
            self._write_states(batch)
        for index, bias in batch.biases.items():
            samples["num_biases"][index] = len(bias.tokens)
            samples["biases_at"][index] = used
            used = self._append(used, bias.tokens)
            used = self._append(used, bias.values.view(np.int32))
        for index, mask in batch.masks.items():
            samples["mask_at"][index] = used
            used = self._append(used, mask)
        return self.fixed_size + used

    def read(self, count: int) -> Result:
        if self.vectors is not None:
            return Result.of_vectors(self.vectors[:count])
        return self.result.first(count)

    def _write_states(self, batch: Batch) -> None:
        assert batch.states
        sources, targets = batch.states
        self.parts["sequence_starts"][: len(sources)] = batch.sequence_starts[:-1]
        self.parts["sequence_starts"][len(sources) :] = len(targets)
        self.parts["state_sources"][: len(sources)] = sources
        self.parts["state_targets"][: len(targets)] = targets

    def _append_tasks(self, used: int, prefix: str, tasks: np.ndarray, num_narrow: int) -> int:
        self.task_ranges[f"{prefix}narrow_tasks"][0] = (0, num_narrow, used)
        self.task_ranges[f"{prefix}wide_tasks"][0] = (num_narrow, len(tasks), used)
        return self._append(used, tasks.ravel())

    def _append(self, used: int, words: np.ndarray) -> int:
        self.block_tables[used : used + len(words)] = words
        return used + len(words)
