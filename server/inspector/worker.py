"""The process behind /v1/inspect: a line of JSON in, a line out, on one thread."""

import json
import os
import signal
import sys

import torch

from ...model.architectures import build_program
from ...model.backends.reference.inspection import inspect
from ...model.checkpoint.locate import find_model
from ...model.checkpoint.reader import Checkpoint

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    torch.set_num_threads(1)
    for line in sys.stdin:
        folder, *arguments = json.loads(line)
        print(json.dumps(inspect(build_program(Checkpoint(find_model(folder))), *arguments)), flush=True)
    os._exit(0)
