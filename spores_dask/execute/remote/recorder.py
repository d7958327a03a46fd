"""`Recorder`: records a solver's work, and sends it to the workers as one graph when the client needs a number."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from dask.highlevelgraph import HighLevelGraph

from ...cluster.placement import Addresses, computed, worker_addresses, worker_for
from ...config import settings
from ...plan.machine import current_machine
from ...runtime.fused import together
from ...runtime.keeping import LostStateError
from ..remedies import with_remedies
from ..snapshots import replicated
from .fusion import HOME, Fusion, Thunk

SNAPSHOT_EVERY = 100  # calls of compiled steps. A lost worker costs no more calls than these.


class Recorder:
    """The arrays of one solver, and the calls of compiled steps that are still to be sent.

    A graph computes every array that the solver still refers to, and all the numbers among them come back together.
    """

    def __init__(self, client: Any) -> None:
        self.client = client
        self.remedies: dict[str, Any] = {}  # the options under which its steps' plans are right
        self.replicas: Sequence[Any] = ()  # both copies of the last snapshot, from which Dask makes what is lost
        self._arrays: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._calls: list[Callable[[Addresses], None]] = []
        self._calls_since_snapshot = 0

    def add_array(self, array: Any) -> None:
        self._arrays[id(array)] = array

    def add_call(self, connect: Callable[[Addresses], None]) -> None:
        """`connect` says how the call's results are made on these workers. It may be asked more than once."""
        self._calls.append(connect)

    def fetch(self, thunks: Sequence[Thunk] = ()) -> list[Any]:
        """The values of the thunks. Every array that is a single number learns its value too."""
        numbers = [array for array in self._arrays.values() if not array.shape and array.thunks]
        gathered = Thunk(together, [array.thunks[0] for array in numbers], HOME)
        wanted = [*thunks, *([gathered] if numbers else [])]
        self.flush(wanted, keeps_numbers=False)
        values = self.client.gather([thunk.future for thunk in wanted])
        for array, value in zip(numbers, values.pop() if numbers else (), strict=True):
            array.learn(value)
        if self._calls_since_snapshot >= SNAPSHOT_EVERY:
            self.replicas = self.snapshot([thunk for array in self._arrays.values() for thunk in array.thunks])
            self._calls_since_snapshot = 0
        return values

    def flush(self, apart: Sequence[Thunk], keeps_numbers: bool = True) -> None:
        """Computes all that has been recorded. Each of these thunks gets a future to itself."""
        with_remedies(lambda: self._compute(apart, keeps_numbers), self.remedies)
        self._calls_since_snapshot += len(self._calls)
        self._calls = []

    def snapshot(self, thunks: Sequence[Thunk]) -> Sequence[Any]:
        """Ends the history of computed thunks. Returns the futures that have to be held for as long as that counts."""
        if not (addresses := worker_addresses(self.client)):
            return self.replicas
        workers = {thunk.future.key: worker_for(thunk.place, addresses) for thunk in thunks}
        try:
            copies = replicated(workers, addresses)
        except LostStateError:  # a worker has just gone, and Dask is still making its values again
            computed(HighLevelGraph.from_collections("held", {n.future.key: n.future for n in thunks}), list(workers))
            copies = replicated(workers, addresses)
        firsts = dict(zip(workers, copies, strict=False))
        for thunk in dict.fromkeys(thunks):
            future = firsts[thunk.future.key]
            thunk.hold(future, thunk.location._replace(key=future.key))
        return copies

    def _compute(self, apart: Sequence[Thunk], keeps_numbers: bool) -> None:
        addresses = worker_addresses(self.client)
        for connect in self._calls:
            connect(addresses)
        arrays = [array for array in self._arrays.values() if array.shape or keeps_numbers]
        wanted = [thunk for array in arrays for thunk in array.thunks if thunk.future is None]
        shared = [thunk for thunk in apart if thunk.future is None or thunk.location.number is not None]
        if not (wanted or shared):
            return
        fusion = Fusion(wanted, shared, addresses, current_machine(settings()))
        keys = list(dict.fromkeys(location.key for location in fusion.locations.values()))
        futures = dict(zip(keys, computed(fusion.graph(), keys), strict=True))
        for thunk, location in fusion.locations.items():
            thunk.hold(futures[location.key], location)
