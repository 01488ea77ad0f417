# Run each rank in a Docker container. container.image is by default the one that `mad build` makes.
