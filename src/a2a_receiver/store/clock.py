"""The store clock, which is shared by all processes and tracks the wall clock without its steps.

Lease expiry and poll times are stored timestamps. With the wall clock, a forward step would expire
leases that are in use, and a backward step would suspend polling.
"""

import math
import platform
import time
import zlib
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from .database import Transaction

type Clock = Callable[[], float]

_MAX_SPEEDUP = 0.02
_MAX_SLOWDOWN = 0.1
"""Maximum fractions by which the store clock runs fast or slow after a wall clock step."""
_MAX_SLEWED_STEP = 600
"""Seconds. A larger forward step is treated as a machine suspend and applied immediately."""
_TOLERANCE = 0.05
_CHECK_INTERVAL = 1
_SAVE_INTERVAL = 60
_MICROSECONDS_PER_SECOND = 1_000_000


monotonic_clock: Clock = time.monotonic
"""Seconds since boot, unaffected by wall clock steps. On Linux it includes suspend time."""
if hasattr(time, "CLOCK_BOOTTIME"):
    monotonic_clock = partial(time.clock_gettime, time.CLOCK_BOOTTIME)


@cache
def _get_boot_id() -> int:
    """Return a checksum that identifies the epoch of `monotonic_clock`."""
    files = map(Path, ("/proc/sys/kernel/random/boot_id", "/proc/self/timens_offsets"))
    boot_identity = b"".join(file.read_bytes() for file in files if file.exists())
    return zlib.crc32(boot_identity or platform.node().encode())


class _ClockCalibration(NamedTuple):
    """The last calibration of the store clock against the monotonic and wall clocks."""

    boot_id: float
    monotonic_time: float
    store_time: float
    offset: float
    """The wall clock time minus `store_time`, at calibration."""

    def get_time(self, monotonic_time: float) -> float:
        elapsed = monotonic_time - self.monotonic_time
        if not self.offset:
            return self.store_time + elapsed
        correction = max(-_MAX_SLOWDOWN * elapsed, min(self.offset, _MAX_SPEEDUP * elapsed))
        return self.store_time + elapsed + correction

    def recalibrate(self, monotonic_time: float, wall_time: float) -> _ClockCalibration:
        """Return a calibration that converges on `wall_time`: `self` if still recent and valid."""
        elapsed = monotonic_time - self.monotonic_time
        if self.boot_id != _get_boot_id() or elapsed < 0:
            now = max(wall_time, self.store_time)
        else:
            step = wall_time - (self.store_time + self.offset + elapsed)
            if abs(step) < _TOLERANCE and elapsed < _SAVE_INTERVAL:
                return self
            now = self.get_time(monotonic_time)
            if wall_time - now > _MAX_SLEWED_STEP or abs(wall_time - now) < _TOLERANCE:
                now = wall_time
        return _ClockCalibration(_get_boot_id(), monotonic_time, now, wall_time - now)


_CALIBRATION_ROW_NAMES = ("clock_boot", "clock_steady", "clock_time", "clock_behind")
"""The rows of `a2a_meta` that store the fields of `_ClockCalibration`, in order."""


class MachineClock:
    """The clock for the processes of one machine, which share its calibration through the store."""

    def __init__(self, wall_clock: Clock, monotonic: Clock) -> None:
        self._wall_clock = wall_clock
        self._monotonic = monotonic
        self._calibration = self._calibrate_to_wall_clock()
        self._next_check_at = -math.inf
        self._is_saved = True

    def now(self) -> float:
        return self._calibration.get_time(self._monotonic())

    def read(self, tx: Transaction, may_write: bool) -> float:
        """Return the time for `tx`. Periodically recalibrate, and save that if `may_write`."""
        monotonic_time = self._monotonic()
        if monotonic_time < self._next_check_at and (self._is_saved or not may_write):
            return self._calibration.get_time(monotonic_time)

        rows = dict(tx.query("SELECT name, value FROM a2a_meta WHERE name <> 'format'")())
        if rows:
            stored = _ClockCalibration(
                *(rows[name] / _MICROSECONDS_PER_SECOND for name in _CALIBRATION_ROW_NAMES)
            )
            calibration = stored.recalibrate(self._monotonic(), self._wall_clock())
        else:
            stored, calibration = None, self._calibrate_to_wall_clock()
        if may_write and calibration is not stored:
            for name, value in zip(_CALIBRATION_ROW_NAMES, calibration, strict=True):
                tx.execute(
                    "INSERT INTO a2a_meta VALUES (?, ?)"
                    " ON CONFLICT (name) DO UPDATE SET value = excluded.value",
                    *(name, math.floor(value * _MICROSECONDS_PER_SECOND)),
                )
        self._calibration = calibration
        self._is_saved = may_write or calibration is stored
        self._next_check_at = monotonic_time + _CHECK_INTERVAL
        return self.now()

    def _calibrate_to_wall_clock(self) -> _ClockCalibration:
        return _ClockCalibration(_get_boot_id(), self._monotonic(), self._wall_clock(), 0)


class InjectedClock:
    """A clock that is used without calibration, such as a fake clock in a test."""

    def __init__(self, clock: Clock) -> None:
        self.now = clock

    def read(self, tx: Transaction, may_write: bool) -> float:
        return self.now()


class ServerClock:
    """The database server's clock, so that hosts with clock skew agree on lease expiry."""

    def __init__(self, wall_clock: Clock, monotonic: Clock) -> None:
        self._monotonic = monotonic
        is_injected = monotonic is wall_clock
        self._offset = 0.0 if is_injected else wall_clock() - monotonic()
        # An injected clock may intentionally run ahead, so correct only for the host's real skew.
        self.local = time.time if is_injected else monotonic
        """The clock that provides `requested_at` for `adjust`."""

    def now(self) -> float:
        return self._monotonic() + self._offset

    def adjust(self, requested_at: float, server_time: float) -> None:
        """Apply the smallest offset change consistent with the `server_time` just received."""
        self._offset = max(
            server_time - self.local(), min(self._offset, server_time - requested_at)
        )
