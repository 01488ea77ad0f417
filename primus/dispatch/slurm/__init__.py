"""Runs on Slurm: the script, its submission, and what happens inside the job."""
