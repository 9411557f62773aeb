"""Log lines on standard error, as text or JSON. Nothing logged holds a prompt, a reply or a key."""

import json
import logging
from datetime import UTC, datetime
from typing import Literal

LogFormat = Literal["text", "json"]


class Formatter(logging.Formatter):
    """Writes the time, the level and the message, then any fields that were logged with `extra={"fields": ...}`."""

    def __init__(self, log_format: LogFormat) -> None:
        super().__init__()
        self.log_format = log_format

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        message = super().format(record)
        fields = getattr(record, "fields", {})
        if self.log_format == "json":
            return json.dumps({"time": time, "level": record.levelname, "message": message, **fields})
        pairs = [f"{name}={quote_if_spaced(value)}" for name, value in fields.items()]
        return " ".join([time, record.levelname, message, *pairs])


def quote_if_spaced(value: object) -> str:
    text = str(value)
    return json.dumps(value) if len(text.split()) > 1 else text


def configure_logging(log_format: LogFormat) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(Formatter(log_format))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("redpoll").setLevel(logging.INFO)  # libraries stay at WARNING
