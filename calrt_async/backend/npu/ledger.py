"""The account of what a simulated device has done, in bytes and modelled time."""

import threading
from collections.abc import Mapping

import attrs

from calrt_async.backend.clock import Pipeline


@attrs.frozen(kw_only=True)
class SimulatorStats:
    """Totals since the device was opened or reset. Times are modelled seconds."""

    requests: int
    bytes_to_device: int
    bytes_to_host: int
    modelled_upload_time: float
    modelled_compute_time: float
    modelled_download_time: float
    modelled_pipelined_time: float
    """What all the requests would take if queued at once, so that their stages overlap."""
    faults: Mapping[str, int]
    """How often each kind of fault has struck."""


class Ledger:
    def __init__(self, slots: int, *, half_duplex: bool) -> None:
        self._lock = threading.Lock()
        self._back_to_back = Pipeline(slots, half_duplex=half_duplex)
        self._real_time = Pipeline(slots, half_duplex=half_duplex)
        self._requests = self._bytes_to_device = self._bytes_to_host = 0
        self._upload = self._compute = self._download = 0.0

    def add_copy(self, nbytes: int, seconds: float, to_device: bool) -> None:
        with self._lock:
            if to_device:
                self._bytes_to_device += nbytes
                self._upload += seconds
            else:
                self._bytes_to_host += nbytes
                self._download += seconds

    def add_request(
        self, bytes_in: int, bytes_out: int, upload: float, compute: float, download: float
    ) -> None:
        with self._lock:
            self._requests += 1
            self._bytes_to_device += bytes_in
            self._bytes_to_host += bytes_out
            self._upload += upload
            self._compute += compute
            self._download += download
            self._back_to_back.schedule(0.0, upload, compute, download)

    def pace(self, arrival: float, upload: float, compute: float, download: float) -> float:
        """When, by the clock of `arrival`, the modelled device would finish this request."""
        with self._lock:
            return self._real_time.schedule(arrival, upload, compute, download)

    def stats(self, faults: Mapping[str, int]) -> SimulatorStats:
        with self._lock:
            return SimulatorStats(
                requests=self._requests,
                bytes_to_device=self._bytes_to_device,
                bytes_to_host=self._bytes_to_host,
                modelled_upload_time=self._upload,
                modelled_compute_time=self._compute,
                modelled_download_time=self._download,
                modelled_pipelined_time=self._back_to_back.end,
                faults=faults,
            )
