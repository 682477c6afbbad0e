"""An engine's loop and its threads, in greenlets."""

import ctypes
import queue

from kvcheck.targets.loading import stepped_threads
from kvcheck.targets.loading.stepped_loop import new_greenlet


def test_a_walk_of_64_native_frames_stays_inside_the_greenlet():
    """As torch makes for each of its errors. Beyond the greenlet lie another's stale frames."""

    def depth():
        return ctypes.CDLL(None).backtrace((ctypes.c_void_p * 1000)(), 1000)

    assert new_greenlet(depth).switch() >= depth() + 64


def test_a_thread_runs_only_when_it_is_told_to():
    stepped_threads.restart()
    inbox, seen = stepped_threads.Queue(), []

    def serve():
        try:
            while True:
                seen.append(inbox.get(timeout=1))
        except queue.Empty:
            seen.append("timed out")

    (thread := stepped_threads.Thread(serve)).start()
    inbox.put(1)
    assert (seen, stepped_threads.ready()) == ([], [thread])
    stepped_threads.run_all()
    assert (seen, thread.is_alive()) == ([1], True)
    thread.join()
    assert (seen, thread.is_alive()) == ([1, "timed out"], False)
