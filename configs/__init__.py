"""Presets for `redpoll serve --config NAME`."""
