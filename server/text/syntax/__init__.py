"""How a model marks its thoughts and writes its calls. One description serves grammar, parser and prompt."""
