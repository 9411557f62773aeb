"""A model as a list of ops. Architectures write one; back ends run it."""
