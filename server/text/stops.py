"""Find the first of some strings in a text that arrives in pieces."""


class StopFinder:
    def __init__(self, stops: list[str]) -> None:
        self.stops = [stop for stop in stops if stop]
        self.initials = {stop[0] for stop in self.stops}
        self.held = ""  # may be the start of a stop; once one is found, what follows it
        self.found: str | None = None

    def add(self, piece: str) -> str:
        """Return the text that is now known to come before any stop."""
        if not self.stops:
            return piece
        text = self.held + piece
        if hits := [(at, stop) for stop in self.stops if (at := text.find(stop)) >= 0]:
            at, self.found = min(hits)
            self.held = text[at + len(self.found) :]
            return text[:at]
        starts = (at for at, character in enumerate(text) if character in self.initials)
        at = next((at for at in starts if any(stop.startswith(text[at:]) for stop in self.stops)), len(text))
        self.held = text[at:]
        return text[:at]

    def flush(self) -> str:
        held, self.held = self.held, ""
        return held
