"""Guess tokens cheaply, and check them in a step's spare rows."""
