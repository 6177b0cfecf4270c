"""A workgroup's local data share, with a detector of races.

Each byte remembers which waves have read it and which have written it. A barrier forgets both,
except for accesses that are still in flight: on this chip `s_barrier` does not wait for them. So a
race is found whichever wave the emulator happens to run first.
"""

from dataclasses import dataclass

import numpy as np

from .faults import MissingBarrier, MissingWait, OutOfBounds, UnwrittenLds


@dataclass(slots=True)
class Access:
    waves: np.ndarray  # the Lds's readers or its writers
    wave_bit: int
    places: np.ndarray
    copies_in_flight: np.ndarray | None = None

    def record(self):
        self.waves[self.places] |= self.wave_bit

    def complete(self):
        if self.copies_in_flight is not None:
            self.copies_in_flight[self.places] -= 1


class Lds:
    def __init__(self, size):
        self._bytes = np.zeros(size, np.uint8)
        self._written = np.zeros(size, bool)
        # A bit for each wave.
        self._readers, self._writers, self._adders = np.zeros((3, size), np.uint16)
        self._copies_in_flight = np.zeros(size, np.uint8)

    def read(self, wave, addresses, size):
        """Bytes [lanes, size], and the access for the wave's counters."""
        places = self._places(addresses, size)
        changers = self._writers[places] | self._adders[places]
        self._check_no_other(changers, wave, "reads what another wave wrote")
        self._check_copied(places)
        if not self._written[places].all():
            raise UnwrittenLds(f"LDS byte {places[~self._written[places]][0]} was never written")
        access = Access(self._readers, 1 << wave, places)
        access.record()
        return self._bytes[places], access

    def write(self, wave, addresses, data, is_copy=False):
        """A copy from global memory, unlike a `ds_write`, is not in order with the wave's reads."""
        places = self._places(addresses, data.shape[1])
        users = self._readers[places] | self._adders[places]
        self._check_no_other(users, wave, "overwrites what another wave read")
        # Waves that hold the same value may all store it.
        changed = places[self._bytes[places] != data]
        self._check_no_other(self._writers[changed], wave, "overwrites what another wave wrote")
        if is_copy:
            self._copies_in_flight[places] += 1
        else:
            self._check_copied(places)
        self._bytes[places], self._written[places] = data, True
        access = Access(
            self._writers, 1 << wave, places, self._copies_in_flight if is_copy else None
        )
        access.record()
        return access

    def add(self, wave, addresses, amounts):
        """Atomic, so it races only with plain accesses. Returns the old words, and the access."""
        places = self._places(addresses, 4)
        self._check_no_other(self._readers[places], wave, "adds to what another wave read")
        self._check_no_other(self._writers[places], wave, "adds to what another wave wrote")
        if not self._written[places].all():
            raise UnwrittenLds("an addition to LDS that was never written")
        old = np.empty(len(places), np.uint32)
        for lane in reversed(range(len(places))):  # no order is promised
            word = self._bytes[places[lane, 0] :][:4].view(np.uint32)
            old[lane] = word[0]
            word += amounts[lane]
        access = Access(self._adders, 1 << wave, places)
        access.record()
        return old, access

    def pass_barrier(self, accesses_in_flight):
        self._readers[:] = self._writers[:] = self._adders[:] = 0
        for access in accesses_in_flight:
            access.record()

    def _places(self, addresses, size):
        if len(addresses) and (end := int(addresses.max()) + size) > len(self._bytes):
            raise OutOfBounds(f"an access ends at LDS byte {end}, of {len(self._bytes)}")
        return addresses.astype(np.intp)[:, None] + np.arange(size)

    def _check_copied(self, places):
        if self._copies_in_flight[places].any():
            raise MissingWait("LDS is used while a copy into it may be in flight")

    @staticmethod
    def _check_no_other(waves, wave, action):
        if (waves & ~np.uint16(1 << wave)).any():
            raise MissingBarrier(f"this wave {action}, with no wait and barrier between")
