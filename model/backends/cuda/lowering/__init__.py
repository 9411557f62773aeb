"""Turn a Program's ops into the kernel launches that run them for one bucket of rows."""
