"""The source, linked as the wheel lays it out, for tools that run with nothing installed."""
