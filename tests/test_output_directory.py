"""OutputDirectory: a directory belongs to one command with one config."""

import shutil
import time

import pytest
from conftest import assert_trained, read_log
from helpers import CPU_FLAGS, interrupt_run, read_files

import dino
import eval
import vit


def open_output_directory(path=None):
    """Return the OutputDirectory of a new launch of a command without flags."""
    run_config = {vit.SCRIPT_KEY: "vit", vit.COMMAND_KEY: "train"}
    return vit.OutputDirectory(vit.CommandConfig(output_dir=path and str(path)), run_config, {}, [], [])


def test_finished_run_is_reported_and_not_repeated(training_command, tmp_path, capsys, call_at_step):
    main, flags = training_command
    flags = [*flags, "--steps", "1", "--output_dir", str(tmp_path)]
    results, files = main(flags), read_files(tmp_path)
    capsys.readouterr()
    call_at_step(1, lambda _: pytest.fail("a finished run took a training step"))
    assert main(flags) == results and read_files(tmp_path) == files
    assert f"{tmp_path} is finished" in capsys.readouterr().out


def test_finished_run_prints_its_scores_again(tiny_flags, capsys):
    for _ in range(2):
        results = vit.main([*tiny_flags, "--steps", "1"])
        expected = f"top1 {results['top1']}, top1_commonest_class {results['top1_commonest_class']}"
        assert expected in capsys.readouterr().out.splitlines()


@pytest.fixture(scope="module", params=["stopped", "finished"])
def owned_directory(request, photos, tmp_path_factory):
    """The output directory of a run of vit.py, and its flags. Tests must leave it unchanged."""
    directory = tmp_path_factory.mktemp(request.param)
    flags = [*CPU_FLAGS, "--data_path", str(photos), "--steps", "3", "--output_dir", str(directory)]
    if request.param == "finished":
        vit.main(flags)
    else:
        interrupt_run(vit.main, flags, step=2)
    assert (directory / "results.json").exists() == (request.param == "finished")
    return directory, flags


def assert_rejected(main, argv, pattern, directory):
    """main(argv) raises an InputError that matches `pattern`, and changes no file in `directory`."""
    files = read_files(directory)
    with pytest.raises(vit.InputError, match=pattern):
        main(argv)
    assert read_files(directory) == files


@pytest.mark.parametrize(
    "flag, value, pattern",
    [("--lr", "0.5", r"--lr .*0\.0075.*0\.5"), ("--batch_size_per_gpu", "4", "batch size .*8.*4")],
)
def test_different_config_is_rejected(flag, value, pattern, owned_directory):
    directory, flags = owned_directory
    assert_rejected(vit.main, [*flags, flag, value], pattern, directory)


def test_different_dataset_is_rejected(owned_directory, photos, tmp_path):
    directory, flags = owned_directory
    subset = shutil.copytree(photos, tmp_path / "subset", ignore=shutil.ignore_patterns("7.jpg"))
    pattern = "--data_path .*subset" if (directory / "results.json").exists() else vit.FINGERPRINT_KEY
    assert_rejected(vit.main, [*flags, "--data_path", str(subset)], pattern, directory)


def test_different_trainer_is_rejected(owned_directory):
    directory, flags = owned_directory
    assert_rejected(dino.main, flags, "script .*vit.*dino", directory)


def test_evaluation_into_a_training_directory_is_rejected(owned_directory):
    directory, _ = owned_directory
    argv = ["knn", "--pretrained_weights", str(directory), "--output_dir", str(directory)]
    assert_rejected(eval.main, argv, "script .*vit.*eval", directory)


def test_same_command_is_accepted(owned_directory, tmp_path):
    directory, flags = owned_directory
    copy = shutil.copytree(directory, tmp_path / "run")
    vit.main([*flags, "--output_dir", str(copy)])
    assert_trained(copy, steps=3)


def test_data_directory_is_rejected_as_output_directory(tiny_flags, photos, tmp_path):
    root = shutil.copytree(photos, tmp_path / "data")
    with pytest.raises(vit.InputError, match="--output_dir .*data"):
        vit.main([*tiny_flags, "--steps", "1", "--data_path", str(root), "--output_dir", str(root)])
    assert sorted(path.name for path in root.iterdir()) == ["cross", "disc", "triangle"]


def test_emptied_directory_with_a_user_file_is_rejected(tiny_flags, tmp_path):
    flags, directory = [*tiny_flags, "--steps", "1"], tmp_path / "run"
    vit.main(flags)
    for path in directory.glob("[!.]*"):  # rm run/*
        path.unlink()
    (directory / "curves.png").write_text("user data")
    with pytest.raises(vit.InputError, match="--output_dir .*curves.png"):
        vit.main(flags)
    assert read_files(directory) == {"curves.png": b"user data"}


def test_earlier_of_two_concurrent_launches_stops(tiny_flags, tmp_path, call_at_step):
    flags = [*tiny_flags, "--steps", "5"]
    call_at_step(3, lambda _: vit.main(flags))
    with pytest.raises(vit.InputError, match=f"{tmp_path.name}.*another run"):
        vit.main(flags)
    assert [record["step"] for record in read_log(tmp_path / "run")] == [1, 5]
    assert_trained(tmp_path / "run", steps=5)


def test_launch_cannot_write_after_an_earlier_launch_has_finished(tmp_path):
    earlier = open_output_directory(tmp_path)
    earlier.save_file("log.txt", "earlier")
    later = open_output_directory(tmp_path)
    earlier.save_results({"top1": 50.0})
    files = read_files(tmp_path)
    with pytest.raises(vit.InputError, match=f"{tmp_path.name}.*another run"):
        later.save_file("log.txt", "later")
    assert read_files(tmp_path) == files


def test_launches_in_the_same_second_get_different_default_directories(monkeypatch):
    monkeypatch.setattr(time, "strftime", lambda _: "20270101-120000")
    assert open_output_directory().path != open_output_directory().path
