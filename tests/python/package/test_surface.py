"""What the package declares of itself."""

import ast
import doctest
import inspect
from pathlib import Path

import croton as ct
import write_ops
from croton import _croton

PACKAGE = Path(ct.__file__).parent


def test_the_op_functions_are_the_registrys():
    written = write_ops.source(_croton.Registry([]).ops())
    assert (PACKAGE / "_ops.py").read_text() == written, "run `python python/write_ops.py`"


def test_the_stub_declares_what_the_native_module_has():
    for node in ast.parse((PACKAGE / "_croton.pyi").read_text()).body:
        if isinstance(node, ast.ClassDef):
            declared = {member.name for member in node.body if not member.name.startswith("_")}
            assert declared == {
                name for name in vars(getattr(_croton, node.name)) if name[0] != "_"
            }


def test_all_that_is_public_has_a_docstring():
    # `croton.torch` is there once something has imported it.
    assert sorted(ct.__all__) == [name for name in dir(ct) if name[0] != "_" and name != "torch"]
    for name in ct.__all__:
        item = getattr(ct, name)
        assert item.__doc__, name
        for member, value in vars(item).items() if inspect.isclass(item) else []:
            assert member.startswith("_") or value.__doc__ or inspect.ismemberdescriptor(value), (
                member
            )


def test_the_packages_example():
    assert doctest.testmod(ct) == (0, 6)
