"""Policy architectures, action distributions, and the user-facing `Policy`."""
