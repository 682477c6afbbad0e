"""With `--base`, `run` gives its budget to what reaches the changed lines.

`clues` are the words around each, and `hints` the features and commands that those name.
`waypoints` are the lines on the way to each, and `bearings` what has passed them. `driver` chooses
the tasks by both, `sequences` runs them, and `corpus` keeps the best for later runs.
"""
