"""One run, end to end: `learn`, `resume` and `solve`, with callbacks and checkpoints."""
