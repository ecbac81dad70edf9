"""JAX machinery: tracing, compiling and batching. Nothing here knows any mathematics."""
