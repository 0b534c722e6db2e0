"""Other libraries, and hand-written loops, on the same jobs."""
