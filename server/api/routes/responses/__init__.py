"""/v1/responses: a translation to and from a Conversation."""
