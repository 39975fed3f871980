"""What a user may set: for one board, and for the backend as a whole."""

import attrs

from calrt_async.backend import setting
from calrt_zynqmp.boards import BOARDS


@attrs.frozen(kw_only=True)
class BoardSettings:
    board: str = setting("zu5", choices=tuple(BOARDS))
    # A pass holds whole blocks of 32 filters.
    filter_cap: int = setting(2048, minimum=32, maximum=8192)
    memory_mb: int = setting(1024, minimum=1, maximum=1 << 16)


@attrs.frozen(kw_only=True)
class Settings(BoardSettings):
    count: int = setting(1, minimum=0, maximum=64)
    slots: int = setting(1, minimum=1, maximum=64)
    pace: bool = setting(False)
    watchdog: float = setting(2.0, minimum=1e-3, maximum=86400)
    retries: int = setting(3, minimum=0, maximum=100)
