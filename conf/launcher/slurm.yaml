# Submit to Slurm, a task for each rank. Keep the partition and account in the site's file.
