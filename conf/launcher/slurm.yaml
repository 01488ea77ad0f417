# Submit to Slurm, with one task for each rank. Keep the partition and account in the site file.
