"""The JAX environment protocol, and the built-in environments that implement it."""
