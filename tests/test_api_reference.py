"""The API reference lists every public name, each fully documented, and every doctest passes."""

import doctest
import enum
import importlib
import inspect
import pkgutil
import re
from functools import cached_property
from pathlib import Path

import pytest

import occupax as ox

PACKAGE_DIRECTORY = Path(ox.__file__).parent
REFERENCE_PAGE = Path(__file__).parents[1] / "docs" / "api.md"
DIRECTIVE = re.compile(r"^::: (\S+)(?:\n +options:\n +members: \[(.*)\])?", re.MULTILINE)
SECTION = re.compile(r"^([A-Z]\w+):\n((?:(?: .*)?(?:\n|\Z))*)", re.MULTILINE)


def read_entries():
    """Return the dotted path of each entry on the page, and of each member that it lists."""
    paths = []
    for path, members in DIRECTIVE.findall(REFERENCE_PAGE.read_text("utf-8")):
        paths.append(path)
        paths += [f"{path}.{member}" for member in re.findall(r"\w+", members)]
    return paths


def find_doctest_modules():
    paths = [path for path in PACKAGE_DIRECTORY.rglob("*.py") if ">>> " in path.read_text("utf-8")]
    stems = [path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("") for path in paths]
    return sorted(".".join(stem.parts).removesuffix(".__init__") for stem in stems)


def get_docstring(entry):
    """Return the entry's own docstring. A class's is followed by that of its own `__init__`."""
    documented = [entry]
    if inspect.isclass(entry) and "__init__" in vars(entry):
        documented.append(entry.__init__)
    return "\n\n".join(inspect.cleandoc(item.__doc__ or "") for item in documented)


def get_public_parameters(entry):
    if inspect.isclass(entry) and (
        issubclass(entry, enum.Enum) or not inspect.isfunction(entry.__init__)
    ):
        return []
    parameters = inspect.signature(entry).parameters
    return [name for name in parameters if name != "self" and not name.startswith("_")]


def find_docstring_omissions(entry):
    """Return what the docstring of a class, function or property lacks."""
    docstring = get_docstring(entry)
    summary = docstring.partition("\n\n")[0]
    omissions = [] if summary.endswith(".") else ["summary"]
    if isinstance(entry, property | cached_property):
        return omissions
    sections = SECTION.findall(docstring)
    described = "\n".join(body for title, body in sections if title in ("Args", "Attributes"))
    omissions += [
        f"Args: {name}"
        for name in get_public_parameters(entry)
        if not re.search(rf"^    \*{{0,2}}{name}( \(.*\))?:", described, re.MULTILINE)
    ]
    returns_value = not inspect.isclass(entry) and (
        inspect.signature(entry).return_annotation not in (None, "None")
    )
    if returns_value and not any(title == "Returns" for title, _ in sections):
        omissions.append("Returns")
    if not any(title == "Example" and ">>> " in body for title, body in sections):
        omissions.append("Example")
    return omissions


ENTRIES = read_entries()


def test_reference_lists_every_exported_name():
    exported_paths = {f"{getattr(ox, name).__module__}.{name}" for name in ox.__all__}
    assert not exported_paths - set(ENTRIES)


@pytest.mark.parametrize("path", ENTRIES)
def test_entry_is_fully_documented(path):
    assert find_docstring_omissions(pkgutil.resolve_name(path)) == []


def test_find_docstring_omissions_names_each_missing_part():
    def scale(value: float, factor: float, _cache: None = None) -> float:
        """Multiply two numbers.

        Args:
            value: The number to scale by factor: any sign.
        """

    assert find_docstring_omissions(scale) == ["Args: factor", "Returns", "Example"]


@pytest.mark.parametrize("module_name", find_doctest_modules())
def test_module_doctests_pass(module_name, tmp_path_factory, monkeypatch):
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    failure_reports = []
    for test in doctest.DocTestFinder().find(importlib.import_module(module_name)):
        if test.examples:
            monkeypatch.chdir(tmp_path_factory.mktemp("doctest"))
            runner.run(test, out=failure_reports.append)
    assert not runner.failures, "".join(failure_reports)
    assert runner.tries > 0
    assert not runner.skips
