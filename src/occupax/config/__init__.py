"""Build a `Problem` from text: flags, problem files and utility expressions."""
