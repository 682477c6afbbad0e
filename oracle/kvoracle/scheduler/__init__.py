"""What must be true of a whole scheduler, as its clients and its model see it.

Order, batching, victims, eviction and what is cached are the engine's choices. `oracle.py` takes
one iteration of its loop. The demands stand in lists, at the head of the files that judge them.
"""
