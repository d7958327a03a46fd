"""Saves time in the processes that tests start. conftest.py puts this folder on `PYTHONPATH`.

They share what pydata/sparse compiles, which takes each of them up to 17 s, unless `PLAIN_SPARSE` is set. No library is
imported here before the process itself imports sparse.
"""

import atexit
import gc
import importlib.machinery
import os
import sys


def collect_rarely():
    """A short process spends a quarter of its time in the collector, most of that as it ends."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def cache_compiled_code():
    import locket
    from numba.core.caching import FunctionCache
    from numba.core.dispatcher import Dispatcher

    class LockedCache(FunctionCache):
        def save_overload(self, signature, result):
            # numba writes the index and the code apart, so two writers could mix up their signatures.
            with locket.lock_file(os.path.join(self.cache_path, "lock")):
                super().save_overload(signature, result)

    for name, module in list(sys.modules.items()):
        if name.startswith("sparse."):
            for value in vars(module).values():
                if isinstance(value, Dispatcher):
                    value._cache = LockedCache(value.py_func)


class AfterSparse:
    def find_spec(self, name, path=None, target=None):
        if name != "sparse":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        run = spec.loader.exec_module

        def exec_module(module):
            run(module)
            cache_compiled_code()

        spec.loader.exec_module = exec_module
        return spec


if __name__ == "sitecustomize":
    collect_rarely()
    if "PLAIN_SPARSE" not in os.environ:
        sys.meta_path.insert(0, AfterSparse())
