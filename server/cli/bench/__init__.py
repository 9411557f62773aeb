"""`redpoll bench`: benchmarks of running servers over HTTP, and of the engine in this process."""
