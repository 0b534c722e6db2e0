"""Utilities: the functions of feature expectations that learners and solvers maximise."""
