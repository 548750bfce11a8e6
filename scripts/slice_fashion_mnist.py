"""Cuts the slice of Fashion-MNIST in examples/ from the full set."""

import argparse
import gzip
import math
import struct
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
ROWS = {
    "train-images-idx3-ubyte.gz": 3000,
    "train-labels-idx1-ubyte.gz": 3000,
    "t10k-images-idx3-ubyte.gz": 1000,
    "t10k-labels-idx1-ubyte.gz": 1000,
}


def first_rows(idx: bytes, rows: int) -> bytes:
    """Shortens an IDX file of bytes."""
    rank = idx[3]
    row_bytes: int = math.prod(struct.unpack_from(f">{rank - 1}I", idx, 8))
    return idx[:4] + struct.pack(">I", rows) + idx[8 : 4 + 4 * rank + rows * row_bytes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("full_set", type=Path, help="the folder that holds the four full files")
    full_set = parser.parse_args().full_set
    for name, rows in ROWS.items():
        whole = gzip.decompress((full_set / name).read_bytes())
        (EXAMPLES / name).write_bytes(gzip.compress(first_rows(whole, rows), mtime=0))


if __name__ == "__main__":
    main()
