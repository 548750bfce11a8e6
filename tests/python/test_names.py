"""The names that the first release's docs show keep working. See docs/compatibility.md."""

import names
import pytest

# The ends of released lines that no longer hold, each with its upgrade step in the changelog.
CHANGED = {
    " --any-gpu": "**Upgrade:** leave out `--any-gpu`",
    " connect(cluster, *, stages=None, device='cpu')": '`device="cpu"` to `connect`',
}


def test_no_released_name_is_lost(croton, package):
    released = (names.ROOT / "tests/fixtures/names-1.txt").read_text().splitlines()
    changelog = (names.ROOT / "CHANGELOG.md").read_text()
    assert all(step in changelog for step in CHANGED.values())
    released = [line for line in released if not line.endswith(tuple(CHANGED))]
    if lost := names.lost(released, names.today(croton, package)):
        pytest.fail("\n".join(["these lines of names-1.txt no longer hold:", *lost]), pytrace=False)


@pytest.mark.parametrize(
    ("old", "new", "is_lost"),
    [
        ("f", "g", True),
        ("f()", "f", True),
        ("f", "f()", True),
        ("f(a)", "g(a)", True),
        ("f(a)", "f(b)", True),
        ("f(a, b=1)", "f(a)", True),
        ("f(a, b)", "f(b, a)", True),
        ("f(a, b=1)", "f(a, c=1, b=1)", True),
        ("f(a=1)", "f(a=10)", True),
        ("f(a=1)", "f(a)", True),
        ("f()", "f(a)", True),
        ("f(a)", "f(a, *, b)", True),
        ("f(a)", "f(*, a)", True),
        ("f(a)", "f(a, /)", True),
        ("f(a, *rest)", "f(a, b=1, *rest)", True),
        ("f(a, **others)", "f(a)", True),
        ("f()", "f(a=1)", False),
        ("f(a)", "f(a=1)", False),
        ("f(a, /)", "f(a)", False),
        ("f(*, a=1)", "f(a=1)", False),
        ("f(a, *, b=1)", "f(a, c=1, *, d=(1,2), b=1)", False),
        ("f(a, **others)", "f(a, b=1, **others)", False),
    ],
)
def test_that_check_tells_a_change_from_an_addition(old, new, is_lost):
    assert names.lost([old], [new, "other"]) == ([old] if is_lost else [])
