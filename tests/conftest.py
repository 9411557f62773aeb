import os

import numpy as np
import pytest
import torch

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def gpt2():
    from support.servers import serving

    with serving("gpt2", "--alias", "davinci-002") as server:
        yield server
        assert "Traceback" not in server.stderr()


@pytest.fixture(scope="session")
def smol():
    from support.servers import serving

    with serving() as server:
        yield server
        assert "Traceback" not in server.stderr()


@pytest.fixture
def ordered_products(monkeypatch):
    """Make the interpreter add a product's terms one by one. BLAS rounds by a row's place in its tile."""
    from triton.runtime import interpreter

    def dot(self, left, right, sums, *_):
        terms = left.data.astype("f4").T[:, :, None] * right.data.astype("f4")[:, None]
        return interpreter.TensorHandle(np.concatenate([sums.data[None], terms]).cumsum(0)[-1], sums.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)
