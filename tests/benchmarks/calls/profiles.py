"""cProfile statistics of every thread, in CPU time, so that a wait costs nothing."""

import collections
import cProfile
import pstats
import sys
import threading
import time
import types


class Profiles:
    """Make it before the threads start."""

    def __init__(self):
        self._by_role = collections.defaultdict(list)
        if sys.version_info < (3, 12):  # later, one profiler sees all threads
            threading.setprofile(self._begin)
        self._begin()

    def _begin(self, *_):
        name = threading.current_thread().name
        role = "caller" if name.startswith(("MainThread", "caller")) else "workers"
        profile = cProfile.Profile(time.thread_time_ns, 1e-9)
        self._by_role["runtime" if name == "spectre" else role].append(profile)
        profile.enable()

    def clear(self):
        for profiles in self._by_role.values():
            for profile in profiles:
                profile.clear()

    def write(self, path):
        """Writes all threads to `path`, and each kind to `path.ROLE`. Counts the function calls."""
        whole = pstats.Stats()
        for role, profiles in self._by_role.items():
            part = pstats.Stats()
            for profile in profiles:
                # To disable another thread's profiler would time its frames by this one's clock.
                profile.snapshot_stats()
                if profile.stats:
                    snapshot = types.SimpleNamespace(stats=profile.stats, create_stats=lambda: None)
                    part.add(pstats.Stats(snapshot))
            part.dump_stats(f"{path}.{role}")
            whole.add(part)
        whole.dump_stats(path)
        return whole.total_calls
