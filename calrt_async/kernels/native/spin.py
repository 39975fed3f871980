"""A short wait without the GIL, which another thread can cut shorter."""

from typing import Any

from calrt_async.kernels.native.runner import acquire, pause, release


def count_down() -> Any:
    def kernel(limit: int, other_limit: int) -> int:
        """End another thread's wait, and spin as often as the word at `limit` says.

        If that word is lowered meanwhile, its new value counts from then on.
        """
        left = acquire(limit, 0)
        release(other_limit, 0, 0)
        while left > 0:
            pause()
            left -= 1
            most = acquire(limit, 0)
            if most < left:
                left = most
        return 0

    return kernel
