"""The training loop, policy selection and constraint handling."""
