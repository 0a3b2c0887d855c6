"""Running from an installed package or a read-only checkout."""

import os
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT, assert_trained

pytestmark = pytest.mark.extra


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_trains(source, tiny_flags, tmp_path, monkeypatch):
    pip, requirement = [sys.executable, "-m", "pip", "-q"], f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, requirement], check=True)
        [requirement] = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path / "site", requirement], check=True)
    assert {path.name for path in (tmp_path / "site").glob("*.py")} == {path.name for path in ROOT.glob("*.py")}
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    subprocess.run([sys.executable, "-m", "dino", *tiny_flags, "--steps", "3"], cwd=tmp_path, check=True)
    assert_trained(tmp_path / "run", steps=3)


@pytest.fixture
def read_only_checkout(tmp_path):
    if os.name != "posix":
        pytest.skip("needs POSIX permissions")
    checkout = tmp_path / "checkout"
    checkout.mkdir()
    for path in ROOT.glob("*.py"):
        shutil.copy(path, checkout)
    checkout.chmod(0o555)
    return checkout


def run_fractals_sample(checkout, *flags):
    """Run a command that compiles with numba, with `checkout` as both the working and the home directory."""
    launcher = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []  # root can write anywhere
    command = [*launcher, sys.executable, "fractals.py", "sample", "--num_systems", "3", *flags]
    environment = {key: value for key, value in os.environ.items() if "CACHE" not in key} | {"HOME": str(checkout)}
    return subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True)


def test_command_runs_from_a_read_only_checkout_and_home(read_only_checkout, tmp_path):
    process = run_fractals_sample(read_only_checkout, "--output_dir", tmp_path / "output")
    assert process.returncode == 0, process.stderr
    assert len(os.listdir(read_only_checkout)) == 5


def test_read_only_default_output_directory_suggests_output_dir(read_only_checkout):
    process = run_fractals_sample(read_only_checkout)
    assert process.returncode == 1 and "--output_dir" in process.stderr
    assert len(os.listdir(read_only_checkout)) == 5
