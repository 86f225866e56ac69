"""`doctor --train`: a tiny model under every layout that the devices allow, against the plain reference.

The command writes a folder and follows it. A driver, here or in a job, launches the ranks; they train the cases.
"""
