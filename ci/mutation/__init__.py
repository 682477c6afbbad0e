"""Mechanical mutants of kvpool, judged by the lockstep alone. `ci/mutate` runs this."""
