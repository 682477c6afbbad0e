"""The parts of `against_sglang.py`."""
