"""What is known about one HTTP request: its id, its caller, and what its line in the log will say."""

import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

SCOPE_KEY = "record"
CLIENT_LEFT = 499  # nginx's status for a request that was never answered
MODEL_NAME = re.compile(r"[A-Za-z0-9._:/@~+-]{1,200}")


@dataclass
class RequestRecord:
    id: str
    started: float = field(default_factory=time.monotonic)
    tenant: int = 0  # the number of its key. Tenants share nothing that could tell one about another's text
    status: int = CLIENT_LEFT
    log_fields: dict[str, int | str] = field(default_factory=dict)  # whoever handles the request adds to them

    def note_model(self, name: object) -> None:
        """A name that is not served is the client's text, so it is logged only if it looks like a model's."""
        if isinstance(name, str) and name:
            self.log_fields["model"] = name if MODEL_NAME.fullmatch(name) else "other"


def record_of(scope: Mapping[str, Any]) -> RequestRecord:
    """Takes an ASGI scope, or a Request, which is a view of one."""
    return scope[SCOPE_KEY]
