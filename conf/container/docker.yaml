# Run each rank in a Docker container. The default image is the one that `mad build` makes.
