"""The value of a policy: exact on a known model, or by Monte Carlo with an interval."""
