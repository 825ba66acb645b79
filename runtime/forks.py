"""Keeping a forked child sound. It has only the thread that forked, so a lock that another held would stay taken."""

import os
import threading

LOADING = threading.RLock()
"""Held wherever the runtime may import a module. A fork waits for it, as Python locks each import under way."""

os.register_at_fork(before=LOADING.acquire, after_in_parent=LOADING.release, after_in_child=LOADING.release)
