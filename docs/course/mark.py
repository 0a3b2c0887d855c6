"""Grade submissions with your own copy of the handout, a random seed and a timeout.

    python docs/course/mark.py HANDOUT SUBMISSIONS marks.csv

SUBMISSIONS has a directory for each student. Only the five modules are read from it, at any depth.
Grading runs the students' code with your permissions: use a container or a disposable account.
"""

import argparse
import importlib.util
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
import eval
import vit

Grades = dict[str, tuple[int, str]]  # {function: (points, hint)}


def run_graders(directory: Path, functions: list[str], seed: int, timeout: float) -> list[dict[str, Any]]:
    """Run pytest in `directory`, and return its records: one when each grader starts, and one when it ends."""
    (directory / "graders/functions.txt").write_text("\n".join(functions))
    record_path = directory / "record.jsonl"
    record_path.write_text("")
    command = [sys.executable, "-m", "pytest", f"--seed={seed}", f"--seconds={timeout}", f"--record={record_path}"]
    env = os.environ | {"PYTEST_ADDOPTS": "", "NUMBA_CACHE_DIR": str(directory / "numba")}
    streams: Any = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
    with suppress(subprocess.TimeoutExpired):  # a fallback, in case a submission disables the graders' own timeout
        subprocess.run(command, cwd=directory, env=env, timeout=60 + timeout * len(functions), **streams)
    return [json.loads(line) for line in record_path.read_text().splitlines()]


def find_modules(submission: Path, handout: Path) -> dict[str, Path]:
    """Return {file name: path} of the student's modules, at any depth outside hidden directories and site-packages."""
    modules: dict[str, Path] = {}
    for path in submission.rglob("*.py"):
        is_excluded = any(part[0] == "." or part == "site-packages" for part in path.relative_to(submission).parts)
        if (handout / path.name).exists() and path.is_file() and not is_excluded:
            vit.check_input(path.name not in modules, f"there are several files named {path.name}; expected one")
            modules[path.name] = path
    return modules


def grade_submission(
    handout: Path, modules: dict[str, Path], functions: list[str], seed: int, timeout: float
) -> Grades:
    """Grade `functions` in a temporary copy of the handout, in which the student's `modules` replace the stubs."""
    grades: Grades = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        shutil.copytree(handout / "graders", directory / "graders")
        shutil.copyfile(handout / "pytest.ini", directory / "pytest.ini")
        for module in handout.glob("*.py"):
            shutil.copyfile(modules.get(module.name, module), directory / module.name)
        # A function that hangs or crashes ends the pytest process, so start another for the remaining functions.
        while remaining := [name for name in functions if name not in grades]:
            records = run_graders(directory, remaining, seed, timeout)
            if not records:
                hint = "it has no grader, or a module hangs or crashes on import"
                return grades | dict.fromkeys(remaining, (0, hint))
            grades |= {record["function"]: (record["points"], record["hint"]) for record in records}
    return grades


def main(argv: Sequence[str]) -> None:
    parser = vit.CommandLineParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("handout", "submissions", "csv"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--seconds", type=float, default=60, help="the timeout for each function")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**9), help="the graders' seed; default: random")
    args = parser.parse_args(argv)
    functions_path = args.handout / "graders/functions.txt"
    vit.check_input(functions_path.is_file(), f"{functions_path} is missing; expected a directory from handout.py.")
    vit.check_input(args.seconds > 0, f"--seconds is {args.seconds}, but must be positive.")
    vit.check_input(args.seed >= 0, f"--seed is {args.seed}, but must be at least 0.")
    vit.check_input(not args.csv.exists(), f"{args.csv} already exists; expected the path of a new file.")
    vit.check_input(os.access(args.csv.parent, os.W_OK), f"{args.csv.parent} is not a writable directory.")
    vit.check_input(importlib.util.find_spec("pytest"), "The graders need pytest; install it with pip.")
    functions = functions_path.read_text().split()
    submissions = sorted(path for path in args.submissions.glob("[!.]*") if path.name != "__MACOSX")
    message = f"{args.submissions} has no subdirectories; expected one for each student."
    vit.check_input(any(path.is_dir() for path in submissions), message)

    required_files = {f"{name.partition('.')[0]}.py" for name in functions}
    rows: list[list[object]] = [["student", "total", *functions, "seed", "hints"]]
    for path in submissions:
        try:
            modules = find_modules(path, args.handout)
            message = f"expected a directory that contains {' or '.join(sorted(required_files))}"
            vit.check_input(required_files & modules.keys(), message)
        except vit.InputError as error:
            rows.append([path.name, *[""] * (len(functions) + 2), f"not marked: {error}"])
            print(f"{path.name}: {rows[-1][-1]}")
        else:
            grades = grade_submission(args.handout, modules, functions, args.seed, args.seconds)
            points = [grades[name][0] for name in functions]
            missing = [f"{name}: not submitted" for name in sorted(required_files - modules.keys())]
            hints = [f"{name}: {hint}" for name, (_, hint) in grades.items() if hint]
            rows.append([path.name, sum(points), *points, args.seed, "\n".join(missing + hints)])
            print(f"{path.name}: {sum(points)}", *missing, sep="; ", flush=True)
        vit.write_atomic(args.csv, eval.format_csv(rows))  # after each submission, so that Ctrl-C loses at most one


if __name__ == "__main__":
    vit.run_cli(main)
