"""Grammar for a template's own text, in which some markers are control tokens."""

from collections.abc import Callable

from ....model.tokenizer.tokenizer import Tokenizer
from .lark import Rules, literal


class Speller:
    """A client's text never comes through here, as it would then hold control tokens too."""

    def __init__(self, rules: Rules, tokenizer: Tokenizer) -> None:
        self.rules = rules
        self.tokenizer = tokenizer

    def fixed(self, text: str, spell: Callable[[str], str] = literal) -> str:
        """Matches exactly that. `spell` is for what lies between control tokens."""
        parts = self.tokenizer.split_at_controls(text)
        return " ".join(spell(part) if isinstance(part, str) else f"<[{part}]>" for part in parts)

    def up_to(self, body: str, end: str) -> str:
        """Text that matches the terminal expression `body`, as far as the first `end`, and that too."""
        lead, rest = self._split_lead(end)
        if rest:  # text cannot run past a control token
            return f"{self.rules.add_terminal(f'({body}) {lead}')} {rest}"
        name = self.rules.new_name()
        self.rules[f"{name}[lazy]"] = f"({body}) {lead}"
        return name

    def ended_by(self, body: str, end: str) -> str:
        """As `up_to`, for a body that must be matched in full, and so may not hold the end."""
        if not self._split_lead(end)[1]:
            body = f"({body}) & ~(ANY {literal(end.strip())} ANY)"
        return self.up_to(body, end)

    def _split_lead(self, text: str) -> tuple[str, str]:
        """Grammar for the text before the first control token, and for the rest."""
        first = self.tokenizer.split_at_controls(text)[0]
        lead = first if isinstance(first, str) else ""
        return literal(lead) if lead else "", self.fixed(text.removeprefix(lead))
