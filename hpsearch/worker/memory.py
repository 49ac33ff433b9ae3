"""Counts the bytes in live tensors, real or fake, where no allocator does.

This rests on private parts of torch; tests/worker/test_memory.py holds it to torch's own profiler. That profiler
cannot do the job itself, because it misses whatever gloo frees on its own threads.
"""

import importlib
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_PLAIN = (torch.Tensor, torch.nn.Parameter, FakeTensor)
# On real tensors these return their input, but on fake tensors they make a copy.
_PASS_THROUGH = ("_c10d_functional::wait_tensor", "_c10d_functional::_wrap_tensor_autograd")


@dataclass
class Tally:
    live: int = 0
    peak: int = 0

    def __post_init__(self) -> None:
        self._sizes: dict[int, int] = {}
        self._lock = threading.RLock()

    def count(self, storage: torch.UntypedStorage) -> None:
        key = id(storage)
        with self._lock:
            if key not in self._sizes:
                weakref.finalize(storage, self._release, key)
            growth = storage.nbytes() - self._sizes.get(key, 0)
            self._sizes[key] = storage.nbytes()
            self.live += growth
            self.peak = max(self.peak, self.live)

    def _release(self, key: int) -> None:
        with self._lock:
            self.live -= self._sizes.pop(key)


class _Counting(TorchDispatchMode):
    def __init__(self, tally: Tally, fake: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tally, self._fake = tally, fake
        # Entered for one operation at a time: around a whole step, it would switch off DTensor's caches.
        self._mode: AbstractContextManager[object] = (
            FakeTensorMode(allow_non_fake_inputs=True) if fake else nullcontext()
        )

    def __torch_dispatch__(self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in _PLAIN and not issubclass(kind, torch.nn.Parameter) for kind in types):
            return NotImplemented  # a DTensor unwraps itself, and its local operations come back here
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None:
            return func(*args, **(kwargs or {}))  # DTensor working out a global shape, which takes no memory
        if self._fake and func.name() in _PASS_THROUGH:
            func = torch.ops.aten.alias.default
        with self._mode:
            result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if type(tensor) in _PLAIN and tensor.device.type != "meta":
                self._tally.count(tensor.untyped_storage())
        return result


@contextmanager
def counting_tensors(*, fake: bool) -> Iterator[Tally]:
    """Counts the tensors that are made inside the block. If `fake`, they have no memory and nothing is computed."""
    if fake and not torch._C._dispatch_has_kernel_for_dispatch_key("c10d::allreduce_", "Meta"):
        importlib.import_module("torch.distributed._tools.fake_collectives")  # older releases register them here
    tally = Tally()
    resize = torch.UntypedStorage.resize_

    def counted_resize(storage: torch.UntypedStorage, size: int) -> None:
        """FSDP2 frees and refills weights by resizing their storage, which the dispatcher never sees."""
        resize(storage, size)
        tally.count(storage)

    with patch.object(torch.UntypedStorage, "resize_", counted_resize), _Counting(tally, fake):
        yield tally
