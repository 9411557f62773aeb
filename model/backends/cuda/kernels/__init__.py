"""The Triton kernels. A row whose position is negative only pads a bucket, and must not touch the cache."""
