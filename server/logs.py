"""Log lines on standard error, as text or JSON. Nothing logged holds a prompt, a reply or a key."""

import json
import logging
from datetime import UTC, datetime
from typing import Literal

LogFormat = Literal["text", "json"]


class Formatter(logging.Formatter):
    """A record's `fields` are shown after its message."""

    def __init__(self, kind: LogFormat) -> None:
        super().__init__()
        self.kind = kind

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        message, fields = super().format(record), getattr(record, "fields", {})
        if self.kind == "json":
            return json.dumps({"time": time, "level": record.levelname, "message": message, **fields})
        return " ".join(
            [time, record.levelname, message, *(f"{name}={as_word(value)}" for name, value in fields.items())]
        )


def as_word(value: object) -> str:
    return json.dumps(value) if len(str(value).split()) > 1 else str(value)


def configure_logging(kind: LogFormat) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(Formatter(kind))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("redpoll").setLevel(logging.INFO)
