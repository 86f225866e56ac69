"""Many runs that differ in a few settings: the trials, where they run, and their ranking."""
