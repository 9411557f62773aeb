"""The playground's files."""
