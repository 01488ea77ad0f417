# Run each rank in a Podman container, rootless or not. The default image is the one that `mad build` makes.
