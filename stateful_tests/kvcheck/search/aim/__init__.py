"""With `--base`, `run` gives its budget to what reaches the changed lines.

`waypoints` are the lines on the way to each, and `bearings` what has passed them. `driver` chooses
the tasks by that, `sequences` runs them, and `corpus` keeps the best for later runs.
"""
