"""Proves the checker: faults are planted in kvpool from outside, and the search must catch each."""
