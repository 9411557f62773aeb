"""How the HTTP process talks to the processes that it starts."""
