"""Write deltas as chat's choices: a message when whole, and changes to one when streamed."""

from collections import Counter

from ....text.choice import Delta
from ....text.parser import Piece
from ...generating.generation import Generation
from ...request.fields import Json


class ChatWriter:
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, generation: Generation, wants_logprobs: bool) -> None:
        self.generation = generation
        self.wants_logprobs = wants_logprobs
        self.num_introduced = 0  # choices whose role has been streamed
        self.num_calls: Counter[int] = Counter()  # streamed so far, by choice

    def whole(self, delta: Delta) -> Json:
        message: Json = {"role": "assistant", "content": delta.text, "refusal": None}
        for piece in delta.pieces:
            if piece.kind == "reasoning":
                message["reasoning_content"] = piece.text
            elif piece.kind == "call":
                calls = message.setdefault("tool_calls", [])
                calls.append(new_call(piece.text, self.generation.call_id(len(calls))))
            elif piece.kind == "arguments":
                message["tool_calls"][-1]["function"]["arguments"] = piece.text
        if "tool_calls" in message and not message["content"]:
            message["content"] = None
        return {
            "index": delta.index,
            "message": message,
            "logprobs": self._logprobs(delta),
            "finish_reason": delta.finish,
        }

    def chunks(self, delta: Delta) -> list[Json]:
        chunks = []
        # The SDK wants choices introduced in order, and counts the logprobs of a choice's first chunk twice.
        while self.num_introduced <= delta.index:
            chunks.append(chunk(self.num_introduced, {"role": "assistant", "content": ""}))
            self.num_introduced += 1

        for piece in delta.pieces:
            chunks.append(chunk(delta.index, self._change(delta.index, piece)))
        if delta.scored:
            if not delta.pieces:  # a token may have logprobs and no text
                chunks.append(chunk(delta.index, {}))
            chunks[-1]["logprobs"] = self._logprobs(delta)
        if delta.finish:
            chunks.append(chunk(delta.index, {}, finish=delta.finish))
        return chunks

    def _change(self, index: int, piece: Piece) -> Json:
        """What a piece adds to the message of the choice at `index`."""
        if piece.kind == "content":
            return {"content": piece.text}
        if piece.kind == "reasoning":
            return {"reasoning_content": piece.text}
        if piece.kind == "call":
            call = new_call(piece.text, self.generation.call_id(self.num_calls[index]))
            self.num_calls[index] += 1
        else:
            call = {"function": {"arguments": piece.text}}
        return {"tool_calls": [{"index": self.num_calls[index] - 1, **call}]}

    def _logprobs(self, delta: Delta) -> Json | None:
        if not self.wants_logprobs:
            return None
        return {"content": self.generation.describe_logprobs(delta.scored), "refusal": None}


def new_call(name: str, call_id: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": ""}}


def chunk(index: int, change: Json, finish: str | None = None) -> Json:
    return {"index": index, "delta": change, "logprobs": None, "finish_reason": finish}
