import os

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
