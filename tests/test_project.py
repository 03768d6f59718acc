"""The import graph, the documentation of public names, and every example in the manual."""

import inspect
import re
import shlex
import subprocess
import sys
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import grimp
import pytest

import chaoscast as cc

ROOT = Path(__file__).parents[1]
PAGES = {
    path: path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


def test_each_layer_imports_only_from_those_below():
    script = "from importlinter.cli import lint_imports; raise SystemExit(lint_imports())"
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout


def test_no_modules_import_each_other_in_a_cycle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph("chaoscast", exclude_type_checking_imports=False, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert "chaoscast.api.model" in imports["chaoscast"]  # a type-only import
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        pytest.fail(f"import cycle: {' -> '.join(reversed(error.args[1]))}")


def list_public_members():
    """Every public name, and the methods and properties that the package gives its classes."""
    members = {name: getattr(cc, name) for name in cc.__all__}
    for class_name in [name for name in members if inspect.isclass(members[name])]:
        for base in reversed(members[class_name].__mro__):
            if not base.__module__.startswith("chaoscast."):
                continue
            for name, value in vars(base).items():
                is_property = isinstance(value, property | cached_property)
                if not name.startswith("_") and (is_property or inspect.isroutine(value)):
                    members[f"{class_name}.{name}"] = getattr(members[class_name], name)
    return members


PUBLIC_MEMBERS = list_public_members()
# Users receive instances of these classes and never call their constructors.
RETURNED_CLASSES = (cc.Model, cc.State, cc.Tracker)


def has_written_docstring(class_):
    """False for an inherited docstring, and for the signature that ``dataclass`` generates."""
    docstring = vars(class_).get("__doc__")
    return bool(docstring) and not docstring.startswith(f"{class_.__name__}(")


def parse_parameter_names(docstring):
    """The names in the entries of a NumPy-style Parameters section."""
    parts = re.split(r"^(\w[\w ]*)\n-{3,}\n", docstring, flags=re.M)
    section = dict(zip(parts[1::2], parts[2::2], strict=True)).get("Parameters", "")
    entries = re.findall(r"^([^\s:][^:\n]*)", section, re.M)
    return {name for entry in entries for name in re.findall(r"\w+", entry)}


@pytest.mark.parametrize("name", PUBLIC_MEMBERS)
def test_a_public_member_has_a_docstring_that_lists_its_parameters(name):
    member = PUBLIC_MEMBERS[name]
    assert has_written_docstring(member) if inspect.isclass(member) else inspect.getdoc(member)
    is_exception = inspect.isclass(member) and issubclass(member, BaseException)
    if not callable(member) or is_exception:
        return
    signature = inspect.signature(member)  # evaluates the annotations, as a notebook's help does
    if member not in RETURNED_CLASSES:
        documented = parse_parameter_names(inspect.getdoc(member))
        assert documented == set(signature.parameters) - {"self"}


@pytest.mark.parametrize("name", cc.__all__)
def test_the_manual_mentions_a_public_name(name):
    assert any(re.search(rf"\b{name}\b", text) for text in PAGES.values())


def extract_examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.M | re.S)


def find_prerequisite(page):
    """The name of the page whose variables this page's examples use, or None."""
    match = re.search(r"examples go on from \[.*?\]\((.*?)\)", PAGES[page])
    return match and match[1]


PYTHON_PAGES = [x for x in PAGES if extract_examples(x, "python") and not find_prerequisite(x)]
CONSOLE_PAGES = [x for x in PAGES if extract_examples(x, "console")]


@pytest.mark.parametrize("page", PYTHON_PAGES, ids=lambda path: path.name)
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(extract_examples(page, "python")), namespace := {})
    for dependent in (x for x in PAGES if find_prerequisite(x) == page.name):
        exec("\n".join(extract_examples(dependent, "python")), dict(namespace))


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_example_scripts_run(script, tmp_path):
    subprocess.run([sys.executable, script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("page", CONSOLE_PAGES, ids=lambda path: path.name)
def test_console_examples_run(page, tmp_path):
    for line in "".join(extract_examples(page, "console")).splitlines():
        command = [sys.executable, "-m", *shlex.split(line.removeprefix("$ "))]
        subprocess.run(command, cwd=tmp_path, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?(.*?)\)", PAGES[page]):
        target = page.parent / name if name else page
        assert target.exists(), name
        titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles]
