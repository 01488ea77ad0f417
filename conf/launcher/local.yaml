# Run on this machine.
