"""One module for each command. Its `run(arguments)` does the work, prints the result and gives the exit status."""
