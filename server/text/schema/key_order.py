"""Rules for an object whose keys come in any order, each once.

Listing every order would take a factorial number of rules. But an llguidance rule can carry a 64-bit parameter: it is
declared as `name::_`, called as `name::VALUE`, and an alternative followed by `%if CONDITION` is open only for some
values. `[a:b]` means the bits from a up to b. The parameter here records which keys have been written:

    bits 0 to 51    one for each of the first 52 keys, the "tracked" ones, set once that key is written
    bits 52 to 63   a count of the further required keys that are written, which keep their order among themselves

Further optional keys are not recorded, and so could repeat.
"""

from dataclasses import dataclass

from .lark import Bounds, Punctuation, Rules

TRACKED_KEYS = 52
TRACKED_BITS = f"[0:{TRACKED_KEYS}]"
COUNTER_BITS = f"[{TRACKED_KEYS}:64]"


@dataclass(frozen=True)
class Members:
    """The members of an object. Each is a rule's body, for a key, its colon and its value."""

    listed: list[str]  # the required ones first
    num_required: int
    unlisted: str  # for a member with any other key, or empty if there may be none
    bounds: Bounds  # on how many the object has

    def in_any_order(self, rules: Rules, braces: Punctuation) -> str:
        """Add the rules for one or more members and the closing brace, and return a call to the first."""
        member = rules.new_name()
        after_member = rules.new_name()
        alternatives = [f"({self.unlisted}) {after_member}::_"] if self.unlisted else []
        for index, body in enumerate(self.listed):
            alternatives.append(f"{body} {after_member}::{self._record(index)}")
        rules[f"{member}::_"] = " | ".join(alternatives)
        going_on = f"{braces.comma} {member}::_ %if {self._may_go_on()}"
        rules[f"{after_member}::_"] = f"{braces.closing} %if {self._may_end()} | {going_on}"
        return f"{member}::0"

    @property
    def _num_counted(self) -> int:
        """The required keys that are not tracked."""
        return max(self.num_required - TRACKED_KEYS, 0)

    @property
    def _enforced_bounds(self) -> Bounds:
        """The number of members is known only if every key is tracked. The required keys win over a maximum."""
        if self.unlisted or len(self.listed) > TRACKED_KEYS:
            return Bounds()
        fewest = min(self.bounds.fewest, len(self.listed))
        most = None if self.bounds.most is None else max(self.bounds.most, self.num_required)
        return Bounds(fewest, most)

    def _record(self, index: int) -> str:
        """The parameter once a listed member is written, and the condition on which it may be."""
        if index < TRACKED_KEYS:
            return f"set_bit({index}) %if {self._may_write_tracked(index)}"
        if index < self.num_required:
            return f"incr({COUNTER_BITS}) %if eq({COUNTER_BITS}, {index - TRACKED_KEYS})"
        return "_"

    def _may_write_tracked(self, index: int) -> str:
        is_unwritten = f"bit_clear({index})"
        most = self._enforced_bounds.most
        if most is None or index < self.num_required:
            return is_unwritten
        # An optional key must leave room for all the required ones.
        most_optional = min(most - self.num_required, TRACKED_KEYS)
        optional_bits = f"[{self.num_required}:{TRACKED_KEYS}]"
        return f"and({is_unwritten}, bit_count_lt({optional_bits}, {most_optional}))"

    def _may_end(self) -> str:
        has_enough = f"bit_count_ge(_, {self._enforced_bounds.fewest})"
        has_all_counted = f"eq({COUNTER_BITS}, {self._num_counted})"
        condition = f"and({has_enough}, {has_all_counted})"
        if not self.num_required:
            return condition
        required_bits = f"[0:{min(self.num_required, TRACKED_KEYS)}]"
        return f"and({condition}, is_ones({required_bits}))"

    def _may_go_on(self) -> str:
        """A comma is allowed only if some member can follow it."""
        has_unrecorded_keys = len(self.listed) > max(TRACKED_KEYS, self.num_required)
        if self.unlisted or has_unrecorded_keys:
            return "true"
        most_tracked = min(len(self.listed), TRACKED_KEYS, self._enforced_bounds.most or TRACKED_KEYS)
        return f"or(bit_count_lt({TRACKED_BITS}, {most_tracked}), lt({COUNTER_BITS}, {self._num_counted}))"
