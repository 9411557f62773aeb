"""End a reply's thoughts once they have taken their budget of tokens."""

import numpy as np

from .grammar_constraint import GrammarConstraint
from .protocol import ReasoningBudget


class BudgetConstraint:
    """A `Constraint` around the reply's grammar, which says what may follow the thoughts.

    It goes by the reply's bytes, because a model can spell a marker with other tokens than the usual ones.
    """

    def __init__(self, grammar: GrammarConstraint, budget: ReasoningBudget, token_bytes: list[bytes]) -> None:
        self.grammar = grammar
        self.budget = budget
        self.token_bytes = token_bytes
        self.awaited = budget.opener  # what has yet to come before the thoughts have begun
        self.recent = b""  # enough of them to hold their closer
        self.is_watching = True

    @property
    def masks(self) -> list[np.ndarray]:
        return self.grammar.masks

    @property
    def is_complete(self) -> bool:
        return self.grammar.is_complete

    @property
    def num_taken(self) -> int:
        return self.grammar.num_taken

    def advance(self, token: int | None) -> list[int]:
        forced = self.grammar.advance(token)
        for taken in forced if token is None else [token, *forced]:
            if self.is_watching:
                self._read(self.token_bytes[taken])
        is_due = self.is_watching and not self.awaited and self.num_taken >= self.budget.max_tokens
        if is_due and self.grammar.allows(self.budget.closing_tokens):  # it does not in the middle of a character
            self.is_watching = False
            return forced + self.grammar.force(self.budget.closing_tokens)
        return forced

    def look_ahead(self, draft: list[int]) -> int:
        if self.is_watching:  # the last token of the budget forces others
            draft = draft[: max(self.budget.max_tokens - self.num_taken - 1, 0)]
        return self.grammar.look_ahead(draft)

    def _read(self, text: bytes) -> None:
        if self.awaited:
            self.is_watching = self.awaited.startswith(text) or text.startswith(self.awaited)
            self.recent = text[len(self.awaited) :]
            self.awaited = self.awaited[len(text) :]
        else:
            self.recent = self.recent[-len(self.budget.closer) :] + text
        if self.budget.closer in self.recent:
            self.is_watching = False
