"""/v1/chat/completions: a translation to and from a Conversation."""
