"""docs/course/handout.py: what the students' copy contains, and what it must not."""

import ast
import sys

import pytest
from conftest import ROOT

import vit

sys.path.append(str(ROOT / "docs/course"))
import handout

FUNCTIONS = [name for names in handout.ASSIGNMENTS.values() for name in names]


@pytest.fixture(scope="module")
def handout_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("handout")
    handout.main([str(directory)])
    return directory


@pytest.fixture(scope="module")
def handout_text(handout_directory):
    """The concatenation of all the handout's text files."""
    suffixes = ".py", ".md", ".html", ".ipynb"
    return "".join(path.read_text() for path in handout_directory.rglob("*") if path.suffix in suffixes)


def read_module(directory, function_name):
    return (directory / f"{function_name.partition('.')[0]}.py").read_text()


def dump_interface(function):
    return ast.dump(function.args), [*map(ast.dump, function.decorator_list)], ast.get_docstring(function)


def test_five_assignments_have_four_to_six_functions_each():
    assert len(handout.ASSIGNMENTS) == 5
    assert all(4 <= len(names) <= 6 for names in handout.ASSIGNMENTS.values())


def test_stubs_keep_signature_decorators_and_docstring(handout_directory):
    for name in FUNCTIONS:
        original, stub = (handout.find_function(read_module(root, name), name) for root in (ROOT, handout_directory))
        assert dump_interface(stub) == dump_interface(original), name


def test_stubs_raise_directly_after_the_docstring(handout_directory):
    for name in FUNCTIONS:
        docstring, statement = handout.find_function(read_module(handout_directory, name), name).body
        assert isinstance(statement, ast.Raise) and statement.lineno == docstring.end_lineno + 1, name


def test_no_file_contains_the_longest_line_of_a_solution(handout_text):
    for name in FUNCTIONS:
        source = read_module(ROOT, name)
        solution = handout.find_function(source, name)
        lines = source.splitlines()[solution.body[1].lineno - 1 : solution.end_lineno]
        longest_line = max((line.partition("#")[0].strip() for line in lines), key=len)
        is_leaked = longest_line in handout_text  # a bool, so that a failure does not print the whole handout
        assert not is_leaked, name


def test_notebooks_and_simclr_are_included(handout_directory):
    assert len(list(handout_directory.glob("docs/course/*.ipynb"))) == 5
    assert (handout_directory / "docs/course/simclr.py").is_file()


def test_tests_rubrics_and_viewer_links_are_excluded(handout_directory, handout_text):
    assert {path.name for path in handout_directory.iterdir() if path.is_dir()} == {"docs", "graders"}
    assert [text for text in ("| Points | For |", "](ifs-viewer.html") if text in handout_text] == []


def test_nonempty_directory_is_rejected(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(vit.InputError) as error:
        handout.main([str(tmp_path)])
    assert str(tmp_path) in str(error.value)


def test_selection_changes_only_its_modules_and_reports_ungraded_functions(tmp_path, capsys):
    handout.main([str(tmp_path), "--assignments", "dino", "--functions", "cfmvit.window_partition"])
    changed = {path.name for path in ROOT.glob("*.py") if path.read_text() != (tmp_path / path.name).read_text()}
    assert changed == {"dino.py", "cfmvit.py"}
    assert [path.name for path in tmp_path.glob("graders/test*")] == ["test_2_dino.py"]
    assert "cfmvit.window_partition" in capsys.readouterr().out


def test_stub_without_docstring_drops_leading_comments_and_nested_decorators():
    header = "class A:\n    @b\n    def f(\n        x,\n    ):\n"
    body = "        # why\n        @c\n        def g(): 1\n"
    stub = '        raise NotImplementedError("m.A.f")\n'
    assert handout.stub_function(f"{header}{body}\ny = 1\n", "m.A.f") == f"{header}{stub}\ny = 1\n"


@pytest.mark.parametrize("name", ["dino.nothing", "dino_loss", "dino.DINOHead"])
def test_unknown_function_is_rejected_before_writing(name, tmp_path):
    with pytest.raises(vit.InputError, match=f"--functions has {name},"):
        handout.main([str(tmp_path / "handout"), "--functions", name])
    assert not (tmp_path / "handout").exists()
