"""With `--base`: which lines the change has touched, and which of those the search has run.

`files` finds what differs, and `statements` where. `recorder` sees them run, in each worker.
"""
