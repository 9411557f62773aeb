"""The process behind /v1/inspect: a line of JSON in, a line out, on one thread."""

import json
import os
import signal
import sys

import torch

from redpoll.model.architectures import build_program
from redpoll.model.checkpoint import Checkpoint
from redpoll.model.files import find_model
from redpoll.model.inspection import inspect

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    torch.set_num_threads(1)
    for line in sys.stdin:
        folder, *arguments = json.loads(line)
        print(json.dumps(inspect(build_program(Checkpoint(find_model(folder))), *arguments)), flush=True)
    os._exit(0)
