"""`--base`: a finding is not new if the code before the change has the same fault.

A baseline knows only what an earlier search met, and an old fault can have rare symptoms.
"""
