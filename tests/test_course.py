"""The course's notebooks agree with the code, the graders and the rubrics. test_docs.py executes them."""

import json
import re
import sys

import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT, parse_config, read_markdown

import cfmvit
import dino
import vit

sys.path.append(str(ROOT / "docs/course"))
import handout

COURSE = ROOT / "docs/course"
NOTEBOOKS = sorted(COURSE.glob("*.ipynb"))
parametrize_notebooks = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def read_cells(path):
    return json.loads(path.read_text())["cells"]


@parametrize_notebooks
def test_notebook_starts_with_the_shared_setup_cell(path):
    assert read_cells(path)[0] == read_cells(NOTEBOOKS[0])[0]


@parametrize_notebooks
def test_notebook_has_no_outputs(path):
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in read_cells(path))


@parametrize_notebooks
def test_notebook_lists_the_graded_functions(path):
    listed_functions = re.findall(r"^\| `(\w+\.[\w.]+)` \|", read_markdown(path), re.M)
    assert listed_functions == handout.ASSIGNMENTS[path.stem[2:]]


@parametrize_notebooks
def test_rubrics_sum_to_4_points_per_question_and_10_for_the_task(path):
    questions = re.findall(r"^\*\*(\d)\.\*\*", read_markdown(path), re.M)
    sections = (COURSE / f"answers/{path.stem}.md").read_text().split("\n## ")[1:]
    assert [section.partition(":")[0] for section in sections] == [*(f"Question {n}" for n in questions), "The task"]
    rubrics = [section.split("| Points | For |")[1] for section in sections]
    totals = [sum(map(int, re.findall(r"^\| (\d) ", rubric, re.M))) for rubric in rubrics]
    assert totals == [4] * len(questions) + [10]


@pytest.mark.parametrize("name, config_class", [("2-dino", dino.DINOConfig), ("5-cfmvit", cfmvit.PretrainConfig)])
def test_batch_size_tasks_keep_the_default_peak_learning_rate(name, config_class):
    def get_peak_learning_rate(flags):
        schedule = vit.Schedule(parse_config(config_class, flags), sample_count=4800)
        return schedule.get_learning_rate(schedule.warmup_steps)

    task_flags = re.findall(r"--steps \d+ --batch_size_per_gpu.*", read_markdown(COURSE / f"{name}.ipynb"))
    assert [get_peak_learning_rate(flags) for flags in ["", *task_flags]] == pytest.approx([0.0025] * 3)


def test_assignment_1_states_the_minimum_loss_under_label_smoothing():
    smoothing = parse_config(vit.SupervisedConfig).label_smoothing
    class_count = len(vit.SCENE_CLASSES)
    targets = (1 - smoothing) * torch.eye(class_count) + smoothing / class_count
    minimum_loss = F.cross_entropy(targets.log(), torch.arange(class_count), label_smoothing=smoothing)
    assert f"=  {minimum_loss:.3f}\n" in read_markdown(COURSE / "1-vit.ipynb")
