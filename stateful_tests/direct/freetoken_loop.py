"""FreeToken's own loop, admission and pool sizing, with a stand-in model and no oracle."""

from collections import Counter

from kvcheck.targets.freetoken import PROJECT as FREETOKEN
from kvcheck.targets.freetoken.server import Server, Settings, Shape
from kvcheck.targets.loading.release import load_release

WINDOW, PAGES, MOST_RUNNING = 128, 32768, 4


def load(spec):
    return Server(load_release(FREETOKEN, spec))


class Loop:
    """To be made and run inside a `SyncWatch`, so that "cuda" exists."""

    def __init__(self, server, overlap=True, page_size=1, window=WINDOW, pages=PAGES):
        asked = Shape(page_size, pages, 0, window, MOST_RUNNING, PAGES)
        self.scheduler = server.start(asked, "radix", Settings(MOST_RUNNING))
        self.scheduler.receive_msg, self.scheduler.send_result = self._receive, self._hear
        self.manager = self.scheduler.cache_manager
        self.running, self.reused, self.answered = set(), {}, Counter()
        self._server, self._overlap, self._inbox, self._last = server, overlap, [], None

    def send(self, uid, prompt, max_tokens):
        self._inbox.append(self._server.request(uid, prompt, max_tokens))
        self.running.add(uid)

    def turn(self):
        if self._overlap:
            self._last = self.scheduler.overlap_loop(self._last)
        else:
            self.scheduler.normal_loop()

    def finish(self, *uids):
        while self.running.intersection(uids):
            self.turn()

    def duplicates(self):
        free = self.manager.free_slots.tolist()
        return len(free) - len(set(free))

    def idle_check(self):
        """What FreeToken's own check says once all requests have ended."""
        self.finish(*self.running)
        self.turn()
        try:
            self.scheduler.run_when_idle()
        except (AssertionError, RuntimeError) as error:
            return str(error)
        return "passes"

    def _receive(self, blocking):
        messages, self._inbox = self._inbox, []
        return messages

    def _hear(self, replies):
        for reply in replies:
            if hasattr(reply, "cached_tokens"):
                self.reused[reply.uid] = reply.cached_tokens
            elif reply.uid in self.running:  # A client reads nothing past the end.
                self.answered[reply.uid] += 1
                if reply.finished:
                    self.running.discard(reply.uid)


def avoid_the_fault(release):
    """Skip a checkpoint that would meet a locked tombstone, and change nothing else."""
    kind = release.module("scheduler.cache").CacheManager
    original = kind.cache_req

    def cache_req(self, req, *, finished):
        if finished or not self.is_swa or not _meets_locked_tombstone(self.prefix_cache, req):
            original(self, req, finished=finished)

    kind.cache_req = cache_req


def _meets_locked_tombstone(tree, req):
    node, start, tokens = tree.root, 0, req.input_ids[: req.cached_len]
    while start < len(tokens) and (node := node.children.get(tree.key_fn(tokens[start:]))):
        if node.swa_tombstone and node.ref_count and start >= req.cache_handle.cached_len:
            return True
        if node.get_match_len(tokens[start:]) < node.length:
            break
        start += node.length
    return False
