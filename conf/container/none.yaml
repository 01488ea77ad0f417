# Run on the machine itself.
