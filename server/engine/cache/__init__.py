"""The cache's bookkeeping. The keys, values and states themselves are the back end's."""
