"""One module per command, each defining a function with the command's name."""
