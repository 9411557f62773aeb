"""How a model sets its thoughts apart from its answer."""

from dataclasses import dataclass
from typing import Literal

PROMPT_END_LENGTH = 200  # enough for a marker and the whitespace after it, without copying a long prompt

# "maybe" if the reply may open its thoughts, and "begun" if the prompt has already done so.
Reasoning = Literal["no", "maybe", "begun"]


@dataclass(frozen=True)
class Channels:
    """A reply reads: think THOUGHTS think_end answer CONTENT. Any of the three may be empty, or hold control tokens."""

    think: str = ""
    think_end: str = ""
    answer: str = ""

    def reasoning_after(self, prompt: str) -> Reasoning:
        """A template may open the thoughts itself, or open and close them to switch them off."""
        if not self.think:
            return "no"
        end = prompt[-PROMPT_END_LENGTH:].rstrip()
        if end.endswith(self.think):
            return "begun"
        # If the answer is a message of its own, the thoughts end just as any other message does.
        if end.endswith(self.think_end) and not self.answer:
            return "no"
        return "maybe"
