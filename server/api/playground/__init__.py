"""The page at /, and the route that serves its files."""
