# Run each rank in a Podman container, rootless or not. container.image is by default the one that `mad build` makes.
