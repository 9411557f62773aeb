"""The start-up check: it passes right kernels, and catches what only a card could break."""

import pytest
import torch
import triton

from redpoll.model.backends.cuda import backend as cuda
from redpoll.model.backends.cuda.selfcheck import SelfCheck
from redpoll.model.errors import StartupError
from support.engines import load
from support.models import edited, tiny

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ordered_products")]


def started(model, **options):
    backend = load(model, "cuda", **options).backend
    return backend, SelfCheck.of(backend.memory.program, backend.capacity, backend.memory.device)


@pytest.fixture
def sabotage(monkeypatch):
    """Break each kernel of a name: `damage` runs after it, with its arguments. The safe tiles may be spared."""

    def sabotage(name, damage, buckets=None, spares_safe_tiles=True):
        launches = cuda.Lowering.launches

        def broken_launches(lowering, bucket, encodes=False):
            is_spared = (spares_safe_tiles and lowering.products.tiling.is_safe) or bucket not in (buckets or [bucket])
            for launch in launches(lowering, bucket, encodes):
                yield launch
                if launch.kernel.__name__ == name and not is_spared:
                    yield lambda launch=launch: damage(**launch.arguments)

        monkeypatch.setattr(cuda.Lowering, "launches", lambda *arguments: list(broken_launches(*arguments)))

    return sabotage


@pytest.mark.parametrize("name", ["gpt2", "bert", "cross-encoder", "t5", "mixtral", "qwen3.5", "gemma4"])
def test_right_kernels_pass(name, capsys):
    backend, check = started(tiny(name), max_context=4, step_tokens=4)
    backend.start(check)
    assert "safe tiles" not in capsys.readouterr().err


def test_right_kernels_pass_with_several_splits_and_fewer_samples_than_rows(monkeypatch, tmp_path):
    monkeypatch.setattr(cuda, "MAX_SAMPLES", 32)
    model = edited(tiny("llama-multi-query"), tmp_path, num_hidden_layers=1, max_position_embeddings=530)
    backend, check = started(model, step_tokens=48)
    backend.buckets = [1, 32, 48]
    assert check.length == 530
    assert check.find_fault(backend) is None


def test_wrong_weights_are_refused():
    backend, check = started(tiny("gpt2"), max_context=8, step_tokens=8)
    backend.memory.weights[backend.memory.program.ops[1].weight].values.neg_()
    with pytest.raises(StartupError, match=r"differ from the reference.*--backend reference"):
        backend.start(check)


def test_embeddings_that_are_all_zero_are_refused(sabotage):
    backend, check = started(tiny("bert"), max_context=4, step_tokens=4)
    sabotage("pool", lambda out, **_: out.zero_(), spares_safe_tiles=False)
    with pytest.raises(StartupError, match="differ from the reference"):
        backend.start(check)


def fail_to_compile(**_):
    raise triton.OutOfResources(300_000, 200_000, "shared memory")


@pytest.mark.parametrize(
    ("kernel", "damage", "buckets", "fault"),
    [
        ("linear", lambda out, **_: out[7:8].mul_(1.002), [8], "8 rows changes the bits"),  # in a full bucket only
        ("attend", lambda out, **_: out.zero_(), None, "differ from the reference"),
        ("embed", lambda history, **_: history.zero_(), None, "the sampler differs"),  # which only penalties show
        ("embed", fail_to_compile, None, "OutOfResources"),
    ],
    ids=["a race", "wrong attention", "wrong penalties", "no compile"],
)
def test_the_safe_tiles_take_over(sabotage, capsys, kernel, damage, buckets, fault):
    backend, check = started(tiny("llama-multi-query"), max_context=20 if "sampler" in fault else 5, step_tokens=8)
    backend.buckets = [8]
    sabotage(kernel, damage, buckets)
    backend.start(check)
    assert fault in capsys.readouterr().err
    assert backend.lowering.products.tiling.is_safe


def test_a_token_that_is_not_passed_on_is_caught():
    backend, check = started(tiny("gpt2"), max_context=3, step_tokens=1)
    launch = backend.launch

    def launch_after_losing_the_token(*arguments):
        backend.memory.results.zero_()
        return launch(*arguments)

    backend.launch = launch_after_losing_the_token
    assert "does not get its token" in check.find_fault(backend)


@pytest.mark.parametrize("length", [20, 1100, 4096])
def test_both_layouts_fill_every_bucket_and_reach_the_last_keys(length):
    program = load(tiny("gpt2"), "reference").backend.program
    capacity = cuda.Capacity(max_context=min(length, 256), block_size=16, num_blocks=99, max_rows=2048, max_samples=256)
    check = SelfCheck.of(program, capacity, torch.device("cpu"))
    check.length = min(length, 1100)
    for bucket in cuda.bucket_sizes(2048):
        for spans in (check._prompts(bucket), check._crowd(bucket)):
            assert sum(end - start for start, end in spans) == bucket
            assert min(start for start, _ in spans) >= 0
            assert max(end for _, end in spans) == check.length
