"""A `Program` becomes launch files, and they become supervised processes here or in a SLURM job."""
