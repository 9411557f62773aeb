"""A module or a folder for each route, or for a few that belong together.

An endpoint's docstring goes into the OpenAPI document, so notes for maintainers are comments.
"""
