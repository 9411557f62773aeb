"""A string's schema as a terminal, for strings that are not JSON's. llguidance compiles only those itself."""

import re

import llguidance

from ..json_values import Json

ANY_CHARACTER = "(?s:.)"
DATE = (
    r"([0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29)"
)
HOURS_AND_MINUTES = "([01][0-9]|2[0-3]):[0-5][0-9]"
TIME = rf"{HOURS_AND_MINUTES}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{HOURS_AND_MINUTES})"
CLOCK_SPAN = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
MAILBOX_WORD = "[A-Za-z0-9!#$%&'*+=?^_`{|}~-]+"
OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
HEXTET = "[0-9A-Fa-f]{1,4}"
URI_CHARACTER = "([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})"


def hextets(fewest: int, most: int) -> str:
    """With colons between them."""
    some = f"{HEXTET}(:{HEXTET}){{{max(fewest - 1, 0)},{most - 1}}}"
    return "" if most == 0 else some if fewest else f"({some})?"


FORMATS = {
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}T{TIME}",
    "duration": f"P([0-9]+W|([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({CLOCK_SPAN})?|{CLOCK_SPAN})",
    "email": rf"{MAILBOX_WORD}(\.{MAILBOX_WORD})*@{LABEL}(\.{LABEL})+",
    "hostname": rf"{LABEL}(\.{LABEL})*",
    "ipv4": rf"{OCTET}(\.{OCTET}){{3}}",
    "ipv6": "|".join([hextets(8, 8), *(f"{hextets(0, count)}::{hextets(0, 7 - count)}" for count in range(8))]),
    "uuid": "[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}",
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{URI_CHARACTER}*(#{URI_CHARACTER}*)?",
}
PATTERN_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?|.", re.DOTALL)  # an escape, a class or a character


def string_terminal(schema: Json, character: str = ANY_CHARACTER) -> str:
    """`character` is a regex for each one that the string may have."""
    lengths = f"{schema.get('minLength', 0)},{schema.get('maxLength', '')}"
    return " & ".join([f"/{character}{{{lengths}}}/", *map(regex_terminal, regexes_of(schema))])


def regexes_of(schema: Json) -> list[str]:
    """Each must match the whole string."""
    regexes = []
    for part in [schema, *schema.get("allOf", [])]:
        if "pattern" in part:
            regexes.append("|".join(map(for_whole_text, branches_of(part["pattern"]))))
        if part.get("format") in FORMATS:
            regexes.append(FORMATS[part["format"]])
    return regexes


def regex_terminal(regex: str) -> str:
    return f"/{llguidance.regex_to_lark(regex, 'dw')}/"  # JSON Schema's \d and \w are ASCII


def branches_of(pattern: str) -> list[list[str]]:
    """The parts of each alternative that is in no group."""
    branches: list[list[str]] = [[]]
    depth = 0
    for part in PATTERN_PART.findall(pattern):
        depth += (part == "(") - (part == ")")
        if part == "|" and depth == 0:
            branches.append([])
        else:
            branches[-1].append(part)
    return branches


def for_whole_text(parts: list[str]) -> str:
    """A pattern may match anywhere, unless it is anchored."""
    anything = f"{ANY_CHARACTER}*"
    parts = parts[1:] if parts[:1] == ["^"] else [anything, *parts]
    parts = parts[:-1] if parts[-1:] == ["$"] else [*parts, anything]
    return "".join(parts)
