"""Framing, and the life of the inspector's process. tests/test_life_cycle.py covers the engine's."""

import asyncio
from dataclasses import replace

import psutil
import pytest
import uvloop

from redpoll.model.checkpoint.locate import find_model
from redpoll.server.engine.protocol import Update
from redpoll.server.ipc import inspector_process
from redpoll.server.ipc.framing import FrameReader, frame
from redpoll.server.ipc.inspector_process import InspectionError, InspectorProcess
from redpoll.server.ipc.messages import Inspect
from support.models import DISTIL
from support.servers import eventually


@pytest.mark.parametrize("piece_size", [1, 3, 50, 10_000])
def test_messages_survive_being_cut_anywhere(piece_size):
    messages = [[], Update(1, token=2, finish="stop"), "x" * 300]
    data = b"".join(map(frame, messages))
    reader = FrameReader()
    received = []
    for start in range(0, len(data), piece_size):
        received += reader.feed(data[start : start + piece_size])
    assert received == messages
    assert received[1].finish == "stop"


def test_the_inspector_recovers_from_death_and_a_lost_client_and_ends_when_idle(monkeypatch):
    monkeypatch.setattr(inspector_process, "IDLE_SECONDS", 0.1)
    question = Inspect(str(find_model(DISTIL)), tokens=[1, 2], layer=0, head=0, quantize="none", max_context=16)
    inspector = InspectorProcess()
    processes = []

    async def start_asking():
        task = asyncio.create_task(inspector.ask(question))
        await asyncio.sleep(0.05)  # far less than its imports take
        processes.append(psutil.Process(inspector.child.process.pid))
        return task

    async def scenario():
        task = await start_asking()
        processes[-1].kill()
        with pytest.raises(InspectionError):
            await task

        task = await start_asking()
        task.cancel()
        answer = await inspector.ask(replace(question, tokens=[1, 2, 3]))
        assert len(answer.attention) == 3
        processes.append(psutil.Process(inspector.child.process.pid))
        await asyncio.sleep(0.3)

    uvloop.run(scenario())
    assert inspector.num_pending == 0
    eventually(lambda: not any(process.is_running() for process in processes))  # a zombie would count as running
