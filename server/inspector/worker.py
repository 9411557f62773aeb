"""The process behind /v1/inspect. It runs the reference back end on one thread, and keeps nothing between questions."""

import torch

from ...model.architectures.build import trace_program
from ...model.backends.reference.inspection import inspect
from ...model.checkpoint.locate import find_model
from ...model.checkpoint.opener import open_checkpoint
from ..ipc.child_process import run_as_child
from ..ipc.framing import Channel
from ..ipc.messages import Inspect, Inspected


def answer(question: Inspect) -> Inspected:
    program = trace_program(open_checkpoint(find_model(question.folder)), question.max_context, question.quantize)
    inspection = inspect(program, question.tokens, question.layer, question.head, question.quantize)
    # Unpickling the back end's own record would import torch into the HTTP process.
    return Inspected(attention=inspection.attention, lens=inspection.lens)


def main(channel: Channel) -> None:
    torch.set_num_threads(1)
    while True:
        for question in channel.receive():
            channel.send(answer(question))


if __name__ == "__main__":
    run_as_child(main)
