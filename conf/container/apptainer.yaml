# Run each rank under Apptainer. container.image names a .sif file that every node can read.
