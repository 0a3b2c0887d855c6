import importlib
import json
import os
from itertools import count
from pathlib import Path

import pytest
import torch
from PIL import Image

import vit

ROOT = Path(__file__).parents[1]


def pytest_configure(config):
    if getattr(config.option, "numprocesses", None):  # with -n, workers that each used every core would be slower
        os.environ["OMP_NUM_THREADS"] = "1"


@pytest.hookimpl(trylast=True)  # after -m has deselected tests
def pytest_collection_modifyitems(items):
    """CI's two workers each get half of the list. Start both halves with `slow` tests, so that none runs last."""
    slow = [item for item in items if item.get_closest_marker("slow")]
    fast = [item for item in items if not item.get_closest_marker("slow")]
    slow_half, fast_half = len(slow) // 2, len(fast) // 2
    items[:] = slow[:slow_half] + fast[:fast_half] + slow[slow_half:] + fast[fast_half:]


def assert_same_run(first_directory, second_directory):
    """The weights, the optimizer's moments and the log are bit-identical."""

    def load_tensors(directory):
        states = torch.load(directory / "checkpoint.pth")["state"]
        states = {name: state["state"] if name.startswith("optimizer") else state for name, state in states.items()}
        return {name: {key: x for key, x in state.items() if "extra" not in str(key)} for name, state in states.items()}

    torch.testing.assert_close(load_tensors(first_directory), load_tensors(second_directory), atol=0, rtol=0)
    assert (first_directory / "log.txt").read_text() == (second_directory / "log.txt").read_text()


def parse_config(config_class, flags=""):
    """Resolve a config from a string of command-line flags."""
    return vit.resolve_config(config_class, vit.parse_flags(config_class, flags.split()))


def read_markdown(path):
    """Return the text of a Markdown file, or of a notebook's Markdown cells."""
    if path.suffix != ".ipynb":
        return path.read_text()
    cells = json.loads(path.read_text())["cells"]
    return "\n\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")


def read_log(directory):
    return [json.loads(line) for line in (directory / "log.txt").read_text().splitlines()]


def assert_trained(directory, steps):
    """The log and the checkpoint reach the last step, with finite weights that differ from their initial values."""
    checkpoint, last_record = torch.load(directory / "checkpoint.pth"), read_log(directory)[-1]
    assert checkpoint["step"] == last_record["step"] == steps and last_record["train_loss"] > 0
    assert all(x.isfinite().all() for x in checkpoint["backbone"].values())
    assert checkpoint["backbone"]["norm.bias"].any()  # initialized to 0


@pytest.fixture
def call_at_step(monkeypatch):
    """call_at_step(n, callback) calls callback(loss) in the n-th step from now. A returned tensor replaces the loss."""

    def call_at_step(step, callback):
        call_counter = count(1)

        def backward(loss, original=torch.Tensor.backward):
            replacement = callback(loss) if next(call_counter) == step else None
            original(replacement if isinstance(replacement, torch.Tensor) else loss)

        monkeypatch.setattr(torch.Tensor, "backward", backward)

    return call_at_step


@pytest.fixture(autouse=True)
def reset_global_state():
    torch.manual_seed(0)
    vit.warn_once.cache_clear()


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return request.param


@pytest.fixture
def real_data():
    """Subsets of public datasets, which may not be republished with this project."""
    directory = ROOT.parent / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("needs the real datasets in ../shared/data")
    return directory


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Three class directories of 20 JPEG files each, with assorted aspect ratios."""
    root = tmp_path_factory.mktemp("photos")
    for i in range(60):
        directory = root / list(vit.SHAPE_SDFS)[i % 3]
        directory.mkdir(exist_ok=True)
        vit.draw_scene(12 * i + i % 3, 48).image.resize((40 + i, 48)).save(directory / f"{i}.jpg")
    return root


@pytest.fixture(scope="session")
def annotated_scenes(tmp_path_factory):
    """Twelve non-square scenes with captions and boxes. One is empty, and the ids start at 0 and have gaps."""
    import cfmvit

    root, ground_truth = tmp_path_factory.mktemp("annotated_scenes"), cfmvit.generate_scene_annotations(range(12))
    (root / "images").mkdir()
    shape_names = list(cfmvit.SHAPE_SDFS)
    images, annotations, rows = [], [], ["file,caption"]
    for i, scene in enumerate(ground_truth.images):
        images.append({"id": 3 * i, "file_name": f"{i}.png", "width": 120, "height": 96})
        Image.fromarray(scene["source"]).crop((0, 0, 120, 96)).save(root / f"images/{i}.png")
        for x in scene["objects"] if i else []:
            left, top, width, height = x["bbox"]
            mask = {"segmentation": [[left, top, left + width, top, left, top + height]]} if i % 4 else {}
            ids = {"id": len(annotations), "image_id": 3 * i, "category_id": 2 * x["category_id"] - 2}
            annotations.append(ids | {"bbox": x["bbox"]} | mask)
        rows.append(f"{i}.png,a " + " and a ".join(shape_names[x["category_id"] - 1] for x in scene["objects"]))
    categories = [{"id": 2 * i, "name": name} for i, name in enumerate(shape_names)]
    coco = {"images": images, "annotations": annotations, "categories": categories}
    (root / "boxes.json").write_text(json.dumps(coco))
    (root / "captions.csv").write_text("\n".join(rows))
    return root


@pytest.fixture(params=["vit", "dino", "fractals", "pretrain", "finetune"])
def training_command(request, annotated_scenes, photos):
    """The main function of each trainer, and the flags of a small run on the CPU."""
    images = ["--data_path", annotated_scenes / "images"]
    script, *flags = {
        "vit": ["vit", "--data_path", photos],
        "dino": ["dino", "--data_path", photos],
        "fractals": ["fractals", "--num_classes", 4, "--points", 500],
        "pretrain": ["cfmvit", "pretrain", *images, "--captions", annotated_scenes / "captions.csv"],
        "finetune": [
            "cfmvit",
            "finetune",
            *images,
            "--annotations",
            annotated_scenes / "boxes.json",
            "--image_size",
            64,
        ],
    }[request.param]
    flags += ["--batch_size_per_gpu", 4, "--device", "cpu", "--precision", "fp32", "--evaluations", 0]
    return importlib.import_module(script).main, list(map(str, flags))


@pytest.fixture
def tiny_flags(photos, tmp_path):
    """The flags of a very short run that writes to tmp_path / "run". Later flags override these."""
    paths = ["--data_path", str(photos), "--output_dir", str(tmp_path / "run")]
    return [*paths, "--batch_size_per_gpu", "8", "--device", "cpu", "--precision", "fp32"]
