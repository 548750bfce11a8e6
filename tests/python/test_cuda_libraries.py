"""Which of NVIDIA's drivers and libraries make a GPU usable, with stand-ins for them."""

import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("cuda"), Path(__file__).with_name("cuda_stub.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libcuda.so", source], check=True)
    (folder / "libnvrtc.so").symlink_to("libcuda.so")
    return folder


@pytest.fixture
def gpu(croton, libraries, monkeypatch):
    def describe(driver, nvrtc):
        versions = {"STUB_DRIVER": driver, "STUB_NVRTC": nvrtc}
        for name, value in (versions | {"LD_LIBRARY_PATH": libraries}).items():
            monkeypatch.setenv(name, str(value))
        return next(
            device for device in croton.report("devices")["devices"] if device["name"] == "cuda:0"
        )

    return describe


@pytest.mark.parametrize(("driver", "major"), [(12030, 12), (13000, 12), (13000, 13)])
def test_libraries_run_on_a_driver_of_their_major_version_or_a_later_one(gpu, driver, major):
    detail = f"Stub, 8 multiprocessors, NVRTC {major}.9"
    assert gpu(driver, major)["detail"] == detail


def test_a_library_that_is_newer_than_the_driver_is_named(gpu):
    found = gpu(12080, 13)
    assert not found["usable"]
    assert "libnvrtc is of CUDA 13" in found["reason"]
    assert "580" in found["reason"]
