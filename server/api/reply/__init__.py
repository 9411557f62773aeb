"""Writing a reply, whole or as a stream, without holding up the event loop."""
