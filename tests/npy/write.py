"""Writes the same numbers in each way that NumPy can, for tests/cli.rs."""

from pathlib import Path

import numpy as np
from numpy.lib.format import write_array

PLAIN = np.arange(24, dtype="<f4").reshape(2, 3, 4) / 4
FILES = {
    "plain": (PLAIN, 1),
    "version-2": (PLAIN, 2),
    "version-3": (PLAIN, 3),
    "fortran": (np.asfortranarray(PLAIN), 1),
    "big-endian": (PLAIN.astype(">f4"), 1),
    "big-endian-fortran": (np.asfortranarray(PLAIN.astype(">f4")), 2),
    "scalar": (np.array(3, dtype="<i8"), 1),
    "scalar-big-endian": (np.array(3, dtype=">i8"), 3),
    "empty": (PLAIN[:0], 1),
    "f64": (PLAIN.astype("<f8"), 1),
    "complex": (np.zeros(1, dtype="<c8"), 1),
    "records": (np.zeros(1, dtype=[("a", "<f4")]), 1),
}

for name, (array, version) in FILES.items():
    with Path(__file__).with_name(f"{name}.npy").open("wb") as file:
        write_array(file, array, version=(version, 0))
