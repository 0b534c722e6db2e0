"""Policy-gradient methods with Monte Carlo returns."""
