"""What `cargo package` takes. scripts/test-install builds it."""

import re
import subprocess
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MEMBERS = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["members"]
MADE_BY_CARGO = {".cargo_vcs_info.json", "Cargo.lock", "Cargo.toml.orig"}


@pytest.mark.parametrize("name", sorted({".", *MEMBERS} - {"python"}))
def test_a_crate_has_its_sources_and_licences_and_no_tests(name):
    crate = ROOT / name
    command = ["cargo", "package", "--list", "--locked", "--allow-dirty", "--quiet"]
    listed = subprocess.check_output(command, cwd=crate, text=True).splitlines()
    packed = {(crate / name).resolve() for name in listed if name not in MADE_BY_CARGO}

    needed = {ROOT / "LICENSE-APACHE", ROOT / "LICENSE-MIT", *crate.glob("build.rs")}
    needed |= {*crate.glob("protos/**/*.proto"), *crate.glob("src/**/*.rs")}
    for source in crate.glob("src/**/*.rs"):
        included = re.findall(r'include_(?:str|bytes)!\("([^"]+)"', source.read_text())
        needed |= {source.parent / name for name in included}
    assert {name.resolve() for name in needed} - packed == set()
    assert [name for name in listed if name.startswith("tests/") or name.endswith(".gz")] == []
