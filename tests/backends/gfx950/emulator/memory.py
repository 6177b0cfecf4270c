"""Global memory: numpy arrays, each at the address that it has in this process."""

import numpy as np

from .faults import OutOfBounds


class Region:
    def __init__(self, array):
        if not array.flags.c_contiguous:
            raise ValueError("only a contiguous array can be mapped")
        self.bytes = array.reshape(-1).view(np.uint8)
        self.start = array.ctypes.data
        self.end = self.start + array.nbytes
        self.loads = []  # (offsets, size) for each instruction

    def requests_by_byte(self):
        """How often a lane has asked for each byte."""
        places = [(offsets[:, None] + np.arange(size)).ravel() for offsets, size in self.loads]
        return np.bincount(np.concatenate(places or [[]]).astype(np.intp), None, len(self.bytes))


class Memory:
    def __init__(self):
        self._regions = []
        self.bytes_loaded = self.bytes_stored = 0
        self.lds_reads = set()  # each pattern of them, for banks.py

    def map(self, array):
        """Lets kernels read and write the array. Returns its address."""
        self._regions.append(Region(array))
        return self._regions[-1].start

    def region(self, first, end):
        """All lanes of an instruction must stay within one array."""
        for region in self._regions:
            if region.start <= first and end <= region.end:
                return region
        for region in self._regions:
            if region.start < end and first < region.end:
                span = f"{first - region.start} to {end - region.start}"
                raise OutOfBounds(
                    f"an access spans bytes {span} of an array of {len(region.bytes)}"
                )
        raise OutOfBounds(f"nothing is mapped at {first:#x}")

    def load(self, addresses, size):
        """Bytes [lanes, size]."""
        if not len(addresses):
            return np.empty((0, size), np.uint8)
        region, offsets = self._locate(addresses, size)
        region.loads.append((offsets, size))
        self.bytes_loaded += len(offsets) * size
        return region.bytes[offsets[:, None] + np.arange(size)]

    def store(self, addresses, data):
        if len(addresses):
            region, offsets = self._locate(addresses, data.shape[1])
            region.bytes[offsets[:, None] + np.arange(data.shape[1])] = data
            self.bytes_stored += data.size

    def _locate(self, addresses, size):
        region = self.region(int(addresses.min()), int(addresses.max()) + size)
        return region, addresses.astype(np.intp) - region.start
