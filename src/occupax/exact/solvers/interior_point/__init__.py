"""The interior-point method for nonlinear problems, with its local models."""
