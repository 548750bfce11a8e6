"""Which of NVIDIA's drivers, libraries and settings make a GPU usable, with stand-ins for them."""

import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("cuda"), Path(__file__).with_name("cuda_stub.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libcuda.so", source], check=True)
    for name in "libnvrtc.so", "libcublasLt.so":
        (folder / name).symlink_to("libcuda.so")
    return folder


@pytest.fixture
def gpu(croton, libraries, monkeypatch):
    def describe(driver=13000, nvrtc=13, cublas=13, **settings):
        versions = {"STUB_DRIVER": driver, "STUB_NVRTC": nvrtc, "STUB_CUBLAS": cublas}
        for name, value in (versions | settings | {"LD_LIBRARY_PATH": libraries}).items():
            monkeypatch.setenv(name, str(value))
        return next(
            device for device in croton.report("devices")["devices"] if device["name"] == "cuda:0"
        )

    return describe


@pytest.mark.parametrize(("driver", "major"), [(12030, 12), (13000, 12), (13000, 13)])
def test_libraries_run_on_a_driver_of_their_major_version_or_a_later_one(gpu, driver, major):
    detail = f"Stub, 8 multiprocessors, NVRTC {major}.9, cuBLASLt {major}.9.0"
    assert gpu(driver, major, major)["detail"] == detail


@pytest.mark.parametrize(
    ("nvrtc", "cublas", "culprit"), [(13, 12, "libnvrtc"), (12, 13, "libcublasLt")]
)
def test_a_library_that_is_newer_than_the_driver_is_named(gpu, nvrtc, cublas, culprit):
    found = gpu(12080, nvrtc, cublas)
    assert not found["usable"]
    assert f"{culprit} is of CUDA 13" in found["reason"]
    assert "580" in found["reason"]


@pytest.mark.parametrize(
    "name",
    ["CUBLAS_EMULATE_SINGLE_PRECISION", "CUBLAS_EMULATE_DOUBLE_PRECISION", "NVIDIA_TF32_OVERRIDE"],
)
def test_a_setting_that_changes_bits_is_refused(gpu, name):
    assert gpu(**{name: 0})["usable"]
    found = gpu(**{name: 1})
    assert not found["usable"]
    assert f"{name}=1" in found["reason"]
