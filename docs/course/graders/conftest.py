"""Reports points and hints. A grader is a test marked `grades(function, points)`; its assertion messages are hints."""

import faulthandler
import json
import random
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

GRADERS_DIRECTORY = Path(__file__).parent
FUNCTIONS = (GRADERS_DIRECTORY / "functions.txt").read_text().split()  # those to grade; handout.py writes the file
options = {}  # pytest's command-line options
grades = []  # (function, points, max_points, hint)

# {regex of an error message: hint}, for errors that have the same cause in any function
ERROR_HINTS = {
    "inplace operation|in-place operation": "An in-place step such as += overwrites a tensor that autograd needs.",
    "more than one element of the written-to": "The rows of an expanded tensor share memory: do not write to them.",
    "view size is not compatible": "After a transpose, view cannot merge axes: use reshape.",
    "Boolean value of Tensor": "Python's min, max and `if` take scalars: use torch.minimum or torch.where.",
    r"sqrt\(\).*must be Tensor": "torch.sqrt takes a tensor: for a Python number, use math.sqrt.",
    "only one element tensors": "The functions of `math` take scalars: for a tensor, use those of torch.",
    "name 'self' is not defined": "This function has no `self`: read any size from the shapes of its arguments.",
    "'Random' object|Random\\.": "`rng` is Python's random.Random, not NumPy's: rng.uniform(a, b) returns one float.",
}


@dataclass
class Feedback:
    """What a grader reports besides its assertions. It updates these fields between its checks."""

    partial_points: int = 0  # awarded if a later check fails
    error_hint: str = ""  # shown if the solution raises an exception from here on, such as a shape mismatch
    note: str = ""  # shown with full points


def pytest_addoption(parser):
    parser.addoption("--seed", type=int, default=0, help="the seed of the graders' random inputs")
    parser.addoption("--seconds", type=float, help="a timeout for each function, which ends the process")
    parser.addoption("--record", help="a file to append the points to, as JSON lines")


def pytest_configure(config):
    config.addinivalue_line("markers", "grades(function, points): the function that a test grades, and its points")
    options.update(vars(config.option))
    restart_timeout()  # an import can hang too


def restart_timeout():
    if options["seconds"]:
        faulthandler.dump_traceback_later(options["seconds"], exit=True, file=2)  # also interrupts compiled loops


def write_record(function, points, hint):
    if options["record"]:
        with open(options["record"], "a") as file:
            print(json.dumps({"function": function, "points": points, "hint": hint}), file=file)


def award_points(function, points, max_points, hint):
    grades.append((function, points, max_points, hint))
    write_record(function, points, hint)


def get_marker_args(item):
    """Return the (function, max_points) of a test's `grades` marker."""
    return item.get_closest_marker("grades").args


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if item.get_closest_marker("grades") and get_marker_args(item)[0] in FUNCTIONS]


def parse_markers(path):
    """Return the (function, max_points) of each `grades` marker in a file, without importing it."""
    matches = re.findall(r'mark\.grades\("([\w.]+)", (\d+)', path.read_text())
    return [(function, int(max_points)) for function, max_points in matches]


def pytest_collectreport(report):
    """If a module fails to import, every grader in a file that imports it awards 0 points."""
    if report.failed:
        message = " ".join(line[1:].strip() for line in report.longreprtext.splitlines() if line.startswith("E "))
        for function, max_points in parse_markers(GRADERS_DIRECTORY / Path(report.fspath).name):
            if function in FUNCTIONS:
                award_points(function, 0, max_points, f"a module cannot be imported: {message}")


@pytest.fixture(autouse=True)
def rng(request):
    """Seed torch, and return a seeded Random. The record written here is the last one if the process dies."""
    write_record(get_marker_args(request.node)[0], 0, "timed out, or crashed")
    restart_timeout()
    torch.manual_seed(options["seed"])
    return random.Random(options["seed"])


@pytest.fixture(autouse=True)
def feedback():
    return Feedback()


@pytest.fixture
def is_close():
    def is_close(actual, expected, tolerance=1e-4):
        """Like torch.allclose, but it accepts anything that converts to a tensor, and never broadcasts."""
        actual, expected = (torch.as_tensor(x).detach().double() for x in (actual, expected))
        return actual.shape == expected.shape and torch.allclose(actual, expected, rtol=tolerance, atol=tolerance)

    return is_close


@pytest.fixture
def check_gradients():
    def check_gradients(function, **tensors):
        """Compare autograd's gradient of function() for each tensor with finite differences in 6 random directions."""
        hint = "look for .detach(), .data, .item(), torch.tensor(...) or no_grad."
        for name, x in tensors.items():
            output = torch.as_tensor(function())
            projection = torch.randn(output.shape, dtype=torch.float64)  # reduces the output to a scalar
            scalar = (projection * output).sum()
            gradient = torch.autograd.grad(scalar, x, allow_unused=True)[0] if output.grad_fn else None
            assert gradient is not None, f"No gradient reaches `{name}`, so training cannot work: {hint}"

            original = x.detach().clone()
            deltas = 0.003 * original.square().mean().sqrt() * torch.randn(6, *x.shape)
            perturbed_scalars = []
            with torch.no_grad():
                for delta in [*deltas, *-deltas]:
                    x.copy_(original + delta)
                    perturbed_scalars.append((projection * function()).sum())
                x.copy_(original)
            plus, minus = torch.stack(perturbed_scalars).chunk(2)
            numerical = (plus - minus) / 2
            analytical = (deltas * gradient).reshape(6, -1).sum(dim=1)
            tolerance = 0.02 * numerical.norm() + 5e-6 * (projection * output).norm()  # for curvature, and rounding
            assert (numerical - analytical).norm() <= tolerance, f"Part of the gradient of `{name}` is lost: {hint}"

    return check_gradients


def format_hint(error, error_hint):
    """Convert the ExceptionInfo of a failed grader to a one-line hint. error_hint is the grader's own fallback."""
    message, *details = [line.strip() for line in str(error.value).splitlines() if line.strip()] or ["failed"]
    student_frames = [frame for frame in error.traceback if Path(frame.path).parent == GRADERS_DIRECTORY.parent]
    if error.errisinstance(NotImplementedError):
        return f"{message} is not implemented yet"
    if error.errisinstance(AssertionError) and Path(error.traceback[-1].path).parent == GRADERS_DIRECTORY:
        return message
    if "nopython" in message or "required for linear algebra" in message:
        reason = " ".join(details[:1] + [line for line in details if line.startswith("File")][:1]) or message
        return f"numba cannot compile it: use loops and scalars, and write out det A and A @ x. ({reason})"
    if "NoneType" in message and not student_frames:
        return "It returns None: is a `return` missing?"
    location = f" at {Path(student_frames[-1].path).name}:{student_frames[-1].lineno + 1}" if student_frames else ""
    message = f"{error.typename}{location}: {message}"
    fallback = "" if error.errisinstance(NameError) else error_hint  # a NameError's own message is clear
    hint = next((hint for pattern, hint in ERROR_HINTS.items() if re.search(pattern, message)), fallback)
    return f"{hint} ({message})" if hint else message


def pytest_runtest_makereport(item, call):
    if call.when == "call":
        function, max_points = get_marker_args(item)
        feedback = item.funcargs["feedback"]
        if call.excinfo:
            award_points(function, feedback.partial_points, max_points, format_hint(call.excinfo, feedback.error_hint))
        else:
            award_points(function, max_points, max_points, feedback.note and f"Note: {feedback.note}")


def pytest_terminal_summary(terminalreporter):
    lines = [f"{points}/{max_points}  {function:33} {hint}".rstrip() for function, points, max_points, hint in grades]
    graded_functions = {name for path in GRADERS_DIRECTORY.glob("test_*.py") for name, _ in parse_markers(path)}
    lines += [f"     {function:33} has no grader" for function in FUNCTIONS if function not in graded_functions]
    total = f"Total: {sum(row[1] for row in grades)} of {sum(row[2] for row in grades)} points"
    terminalreporter.write_line("\n".join(["", *lines, total]))
