# Run the ranks without a container.
