"""One module for each command. Each has a function `main(arguments)`."""
