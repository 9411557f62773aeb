"""Find the first of some strings in a text that arrives in pieces."""


class StopFinder:
    def __init__(self, stops: list[str]) -> None:
        self.stops = [stop for stop in stops if stop]
        self.first_characters = {stop[0] for stop in self.stops}
        self.found: str | None = None
        self.held = ""  # text that may be the start of a stop; once one is found, the text that follows it

    def add(self, piece: str) -> str:
        """Return the text that is now known to come before any stop."""
        if not self.stops:
            return piece
        text = self.held + piece
        matches = [(text.find(stop), stop) for stop in self.stops if stop in text]
        if matches:
            start, self.found = min(matches)
            self.held = text[start + len(self.found) :]
        else:
            start = self._start_of_unfinished_stop(text)
            self.held = text[start:]
        return text[:start]

    def flush(self) -> str:
        """Give up the held text, because no more will come."""
        held = self.held
        self.held = ""
        return held

    def _start_of_unfinished_stop(self, text: str) -> int:
        """Where the longest ending that could grow into a stop starts, or the text's length if none could."""
        for start, character in enumerate(text):
            if character in self.first_characters:
                ending = text[start:]
                if any(stop.startswith(ending) for stop in self.stops):
                    return start
        return len(text)
