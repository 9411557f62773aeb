"""Have a template write a reply that is made of marked parts, and find the model's syntax in the text between them."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from ...engine.prefix import common_prefix_length
from ..json_values import Json
from .calls import TAG
from .channels import Channels

QUESTION = "probe_question"
CONTENT = "probe_content"
THOUGHTS = "probe_thoughts"
NAMES = ["probe_first", "probe_second", "probe_third"]
IDS = ["probeid01", "probeid02", "probeid03"]
REASONING_KEYS = ["reasoning_content", "thinking", "reasoning"]  # under which a template may want past thoughts

# Most templates drop past thoughts, and so never show their markers. Such a closing tag in the source gives them away.
THINK_END_IN_SOURCE = re.compile(r"</(\w+:)?think>|\[/THINK\]|<\|END_THINKING\|>")
ATOM = re.compile(f"{TAG.pattern}|.", re.DOTALL)


class Render(Protocol):
    def __call__(self, messages: list[Json], add_generation_prompt: bool) -> str:
        """With thinking switched on. It is empty if the template refuses the messages."""


@dataclass(frozen=True)
class ReplyProbe:
    render: Render
    source: str  # the template's
    end_markers: list[str]  # the text of the tokens that end a reply

    def reply(self, **fields: object) -> str:
        """What the model itself would write of a message with these fields, or nothing if the template refuses it."""
        return self._first_reply_in(self._after_question([assistant(**fields)], add_generation_prompt=False))

    def find_channels(self, calls_start: str) -> Channels:
        """`calls_start` is what comes before the first tool's name."""
        before_content = self._first_reply_in(self._past_reply.partition(CONTENT)[0]).strip()
        answer = before_content if TAG.search(before_content) else ""
        if think_end := self._think_end:
            return Channels(think_end.replace("/", "").replace("END_", "START_"), think_end, answer)

        # Some show the thoughts only before a call.
        for fields, sequel in zip(reply_kinds(), [answer + CONTENT, calls_start + NAMES[0]], strict=True):
            think, _, after_thoughts = self.reply(**fields, **{self.reasoning_key: THOUGHTS}).partition(THOUGHTS)
            think_end, found, _ = after_thoughts.partition(sequel)
            if found and think.strip() and think_end.strip():
                return Channels(think.strip(), think_end.strip(), answer)
        return Channels(answer=answer)

    @cached_property
    def reasoning_key(self) -> str:
        for key in REASONING_KEYS:
            for fields in reply_kinds():
                if THOUGHTS in self._after_question([assistant(**fields, **{key: THOUGHTS})], False):
                    return key
        return REASONING_KEYS[0]

    def _first_reply_in(self, text: str) -> str:
        text = text.removeprefix(common_start(text, self._turn_start))
        if THOUGHTS not in text and (think_end := self._think_end):
            text = text.rpartition(think_end)[2]  # some templates put in empty thoughts
        for marker in filter(None, [*self.end_markers, self._turn_end]):
            text = text.partition(marker)[0]
        return text

    @cached_property
    def _think_end(self) -> str:
        match = THINK_END_IN_SOURCE.search(self.source)
        return match[0] if match else ""

    @cached_property
    def _turn_start(self) -> str:
        """What the prompt for a reply shares with a past reply. Either may go on with something of its own."""
        prompt = self._after_question([], add_generation_prompt=True)
        past = self._past_reply
        return common_start(prompt, past) if past else prompt

    @cached_property
    def _past_reply(self) -> str:
        """Some templates take the last message for one that is yet to be finished."""
        messages = [assistant(content=CONTENT), {"role": "user", "content": "And?"}]
        return self._after_question(messages, add_generation_prompt=True)

    @cached_property
    def _turn_end(self) -> str:
        turn = self._after_question([assistant(content=CONTENT)], add_generation_prompt=False)
        return turn.partition(CONTENT)[2].strip()

    def _after_question(self, messages: list[Json], add_generation_prompt: bool) -> str:
        text = self.render([{"role": "user", "content": QUESTION}, *messages], add_generation_prompt)
        return text.partition(QUESTION)[2]


def assistant(**fields: object) -> Json:
    return {"role": "assistant", "content": ""} | fields


def calls_of(arguments: Json, count: int = 1) -> list[Json]:
    return [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for call_id, name in zip(IDS[:count], NAMES, strict=False)
    ]


def reply_kinds() -> list[Json]:
    """The fields of one with content, and of one with a call."""
    return [{"content": CONTENT}, {"tool_calls": calls_of({})}]


def common_start(first: str, second: str) -> str:
    """It never ends inside a tag."""
    atoms = ATOM.findall(first)
    return "".join(atoms[: common_prefix_length(atoms, ATOM.findall(second))])


def common_end(first: str, second: str) -> str:
    atoms = ATOM.findall(first)
    length = common_prefix_length(atoms[::-1], ATOM.findall(second)[::-1])
    return "".join(atoms[len(atoms) - length :])
