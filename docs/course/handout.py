"""Create the students' copy: the real source with some function bodies removed, their graders, and the notebooks.

python docs/course/handout.py DIRECTORY                                         # all five assignments
python docs/course/handout.py DIRECTORY --assignments dino
python docs/course/handout.py DIRECTORY --functions dino.dino_loss vit.Attention.weights
"""

import argparse
import ast
import re
import shutil
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path

COURSE = Path(__file__).resolve().parent
ROOT = COURSE.parents[1]
sys.path.insert(0, str(ROOT))
import vit  # noqa: E402

# {assignment: the functions that its grader file marks with `grades`}
ASSIGNMENTS = {
    path.stem.rpartition("_")[2]: re.findall(r'mark\.grades\("([\w.]+)"', path.read_text())
    for path in sorted(COURSE.glob("graders/test_*.py"))
}
# An allowlist, which excludes the git history, the tests, the answers, and the fractal viewer, whose JavaScript
# contains the solution to assignment 4's sampler.
COPIED_PATTERNS = [
    "requirements.txt",
    "LICENSE",
    "docs/*.md",
    "docs/*.png",
    "docs/*.jpg",
    "docs/papers/*",
    "docs/detector.pth",
    "docs/get_data.py",
    "docs/coco-cut.json",
    "docs/course/change-the-method.md",
    "docs/course/koleo.png",
    "docs/course/simclr.py",
    "docs/course/photos/*",
]
PYTEST_INI = "[pytest]\ntestpaths = graders\npythonpath = .\naddopts = -q -rN --tb=no --continue-on-collection-errors\n"


parse_source = cache(ast.parse)


def find_function(source: str, name: str) -> ast.FunctionDef:
    """Return the definition of `name`, which is "module.function" or "module.Class.method"."""
    node: ast.AST | None = parse_source(source)
    for part in name.split(".")[1:]:
        node = next((child for child in getattr(node, "body", []) if getattr(child, "name", None) == part), None)
    if not isinstance(node, ast.FunctionDef):
        expected = "a qualified name such as dino.dino_loss or vit.Attention.weights"
        raise vit.InputError(f"--functions has {name}, which is not a function; expected {expected}.")
    return node


def stub_function(source: str, name: str) -> str:
    """Make the function `name` raise NotImplementedError. Keep only its decorators, signature and docstring."""
    function = find_function(source, name)
    lines = source.splitlines(keepends=True)
    first_statement = function.body[0]
    kept_count = (first_statement.end_lineno or 0) if ast.get_docstring(function) else first_statement.lineno - 1
    while lines[kept_count - 1].lstrip().startswith(("#", "@")) or not lines[kept_count - 1].strip():
        kept_count -= 1  # a comment or decorator above the first statement belongs to the body
    stub = f'{" " * first_statement.col_offset}raise NotImplementedError("{name}")\n'
    return "".join([*lines[:kept_count], stub, *lines[function.end_lineno :]])


def remove_broken_links(page: Path) -> None:
    """Replace each relative Markdown link whose target is not in the handout by the link's text."""
    link_pattern = r"\[([^\]]*)\]\((?!https?:)([^)#]*)[^)]*\)"  # groups: text, target
    text = re.sub(link_pattern, lambda link: link[0] if (page.parent / link[2]).exists() else link[1], page.read_text())
    vit.write_atomic(page, text)


def write_handout(directory: Path, functions: list[str]) -> None:
    """Write the modules with `functions` stubbed, and the graders and notebooks of the assignments that have them."""
    sources = {path.stem: path.read_text() for path in ROOT.glob("*.py")}
    for name in functions:
        module = name.partition(".")[0]
        sources[module] = stub_function(sources.get(module, ""), name)

    graders = [COURSE / "graders/conftest.py"]
    notebooks: list[Path] = []
    for assignment, names in ASSIGNMENTS.items():
        if set(names) & set(functions):
            graders += COURSE.glob(f"graders/*_{assignment}.py")
            notebooks += COURSE.glob(f"?-{assignment}.ipynb")

    notebook_links = "".join(f"- [{path.stem}](docs/course/{path.name})\n" for path in notebooks)
    generated_files = {f"{module}.py": source for module, source in sources.items()} | {
        "pytest.ini": PYTEST_INI,
        "graders/functions.txt": "\n".join(functions) + "\n",
        "README.md": (COURSE / "students.md").read_text() + notebook_links,
    }
    for name, text in generated_files.items():
        vit.write_atomic(directory / name, text)

    copied_files = [path for pattern in COPIED_PATTERNS for path in ROOT.glob(pattern)]
    for path in copied_files + notebooks + graders:
        target = directory / path.relative_to(COURSE if path in graders else ROOT)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target)
    for page in directory.glob("docs/**/*.md"):
        remove_broken_links(page)


def main(argv: Sequence[str]) -> None:
    parser = vit.CommandLineParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, help="a new or empty output directory")
    parser.add_argument("--assignments", nargs="+", default=[], choices=list(ASSIGNMENTS))
    parser.add_argument("--functions", nargs="+", default=[], help="functions to stub, besides those of --assignments")
    args = parser.parse_args(argv)
    directory = args.directory.expanduser()
    vit.check_input(not any(directory.glob("*")), f"{directory} is not empty; expected a new or empty directory.")

    assignments = args.assignments or ([] if args.functions else list(ASSIGNMENTS))
    functions = [name for assignment in assignments for name in ASSIGNMENTS[assignment]]
    functions = list(dict.fromkeys(functions + args.functions))
    write_handout(directory, functions)
    print(f"{directory}: {len(functions)} functions to write")
    if ungraded := [name for name in functions if not any(name in names for names in ASSIGNMENTS.values())]:
        print(f"These have no grader, until you add one to {directory / 'graders'}: {', '.join(ungraded)}")


if __name__ == "__main__":
    vit.run_cli(main)
