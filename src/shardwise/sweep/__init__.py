"""Many runs that differ in a few settings: the grammar, the trials, where they run, and their ranking."""
