"""Many runs: seeds, sweeps, comparisons, trade-off curves and the HTML report."""
