"""Holds the CPU, or the device that CROTON_TEST_DEVICE names, to digests that an H100 gave.

After a change to the arithmetic, run this on an H100 with CROTON_TEST_DEVICE=cuda, and copy the
digests from its failures. Never take them from another device.
"""

import hashlib
import os
from pathlib import Path

import numpy as np
import pytest

DEVICE = os.environ.get("CROTON_TEST_DEVICE", "cpu")
JOB = Path(__file__).with_name("recorded_job.toml")
ON_AN_H100 = {
    "float32": "ec6998e0302a7628a0f636f374da90022699e8685b1717c31b9abd8beab44b1b",
    "tf32": "3f23db7214f9aa2fca1aff67c74b744d2ff64d8597e44e1e8c97b237794f7a07",
    "bfloat16": "67dabccebbb2f204e201cd9d769166ff96e18cdb59bf4f88a15770a31eca500c",
}


def noise(*shape):
    """The same bytes under any version of NumPy."""
    stream = hashlib.shake_128(str(shape).encode()).digest(int(np.prod(shape)))
    return np.frombuffer(stream, np.uint8).reshape(shape)


@pytest.mark.parametrize("precision", ON_AN_H100)
def test_a_job_has_the_digest_that_it_had_on_an_h100(croton, precision):
    croton.save(images=noise(12, 3, 24, 24), tokens=noise(12, 144) % 11)
    options = ["--data-dir", ".", "--out", "out", "--device", DEVICE]
    result = croton.report("run", JOB, *options, "--set", f"precision={precision}")
    assert result["digest"] == ON_AN_H100[precision]
