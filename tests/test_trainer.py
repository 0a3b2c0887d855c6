"""Trainer: the log and its plots, non-finite values, compilation, and the supervised loop that uses it."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from conftest import assert_same_run, read_log
from helpers import raises_without_leaking_workers, run_empty_loop
from PIL import Image

import dino
import vit


def test_supervised_training_beats_majority_baseline(tmp_path):
    results = vit.main(["--steps", "150", "--batch_size_per_gpu", "32", "--output_dir", str(tmp_path)])
    assert results["top1"] > 50 and results["top1_commonest_class"] == 8.33


def test_training_in_a_thread_matches_main_thread(tiny_flags, tmp_path):
    """Some notebooks run cells in a thread, which cannot set signal handlers."""
    with ThreadPoolExecutor() as executor:
        executor.submit(vit.main, [*tiny_flags, "--steps", "2"]).result()
    vit.main([*tiny_flags, "--steps", "2", "--output_dir", str(tmp_path / "main_thread")])
    assert_same_run(tmp_path / "run", tmp_path / "main_thread")


@pytest.mark.parametrize(
    "stop_run",
    [lambda step, trainer: signal.raise_signal(signal.SIGINT), lambda step, trainer: vit.check_input(False, "failed")],
    ids=["signal", "error_in_loop"],
)
def test_stopped_run_shuts_down_its_workers(stop_run, tiny_flags):
    with raises_without_leaking_workers(vit.InputError):
        run_empty_loop([*tiny_flags, "--steps", "9", "--cache_gb", "0", "--num_workers", "1"], stop_run)


def log_decreasing_metric(step, trainer):
    trainer.log_metrics(custom=torch.tensor(-1 - step / 10))


def test_custom_metric_is_logged_at_first_last_and_every_tenth_step(tiny_flags, tmp_path):
    run_empty_loop([*tiny_flags, "--steps", "21", "--evaluations", "1"], log_decreasing_metric)
    assert [record["custom"] for record in read_log(tmp_path / "run")] == pytest.approx([-1, -1.9, -2.9, -3])


def test_custom_metric_gets_its_own_plot(tiny_flags, tmp_path):
    """After accuracy, loss and learning rate, it is the fourth plot: the first of the second row."""
    run_empty_loop([*tiny_flags, "--steps", "21", "--evaluations", "1"], log_decreasing_metric)
    figure = np.asarray(Image.open(tmp_path / "run/curves.png")).astype(int)
    plot = figure[len(figure) // 2 :, : figure.shape[1] // 3][:560]  # above the legend
    rows, columns = (plot[..., 2] - plot[..., 0] > 100).nonzero()  # the first curve is blue
    assert np.ptp(columns) > 300 and np.ptp(rows) > 100 and np.corrcoef(rows, columns)[0, 1] > 0.99


def test_intermittent_metric_appears_in_next_log_record_only(tiny_flags, tmp_path):
    def log_intermittently(step, trainer):
        if step in (3, 25):
            trainer.log_metrics(custom=step)

    run_empty_loop([*tiny_flags, "--steps", "30", "--evaluations", "0"], log_intermittently)
    assert [record.get("custom") for record in read_log(tmp_path / "run")] == [None, 3, None, 25]


@pytest.mark.parametrize("checkpoint_interval, detection_step", [(0, 4), (60, 10)])
def test_nan_loss_stops_run_and_preserves_last_checkpoint(
    training_command, checkpoint_interval, detection_step, tmp_path, monkeypatch, call_at_step
):
    def make_loss_nan(loss):
        monkeypatch.setattr(vit, "CHECKPOINT_INTERVAL_SECONDS", checkpoint_interval)
        return loss * torch.nan

    main, flags = training_command
    monkeypatch.setattr(vit, "CHECKPOINT_INTERVAL_SECONDS", 0)
    call_at_step(4, make_loss_nan)
    with pytest.raises(vit.InputError, match=rf"step {detection_step}\b.*--lr"):
        main([*flags, "--steps", "30", "--output_dir", str(tmp_path)])
    assert torch.load(tmp_path / "checkpoint.pth")["step"] == 3
    assert "NaN" not in (tmp_path / "log.txt").read_text()


def test_nan_buffer_stops_run_and_preserves_last_checkpoint(tiny_flags, tmp_path, monkeypatch):
    def update_buffer(step, trainer):
        trainer.model.register_buffer("center", torch.tensor(torch.nan if step == 2 else 0.0))

    monkeypatch.setattr(vit, "CHECKPOINT_INTERVAL_SECONDS", 0)
    with pytest.raises(vit.InputError, match=r"step 3\b"):
        run_empty_loop([*tiny_flags, "--steps", "9"], update_buffer)
    assert torch.load(tmp_path / "run/checkpoint.pth")["step"] == 2


def test_compile_traces_whole_blocks_and_changes_no_weight(tiny_flags, tmp_path, monkeypatch):
    """The graphs are traced and then run eagerly, since a C++ compiler would take minutes."""
    graphs, flags = [], [*tiny_flags, "--steps", "2", "--evaluations", "0"]

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch._dynamo.config, "recompile_limit", 8)  # the default, restored after Trainer raises it
    monkeypatch.setattr(torch._dynamo.config, "fail_on_recompile_limit_hit", True)
    dino.main(flags)
    with torch.compiler.set_stance(force_backend=record_graph):
        dino.main([*flags, "--compile", "true", "--output_dir", str(tmp_path / "compiled")])
    torch.testing.assert_close(*(vit.load_backbone(tmp_path / name).state_dict() for name in ("run", "compiled")))
    assert graphs and all("scaled_dot_product_attention" in graph.code and "gelu" in graph.code for graph in graphs)
