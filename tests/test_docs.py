"""Every command, example and notebook in the docs runs, at a tiny size, and every link and name in them resolves."""

import importlib
import json
import operator
import re
import shlex
import shutil
import sys
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path

import pytest
from conftest import ROOT, read_markdown

import cfmvit
import eval
import vit

sys.path += [str(ROOT / "docs"), str(ROOT / "docs/course")]
NOTEBOOKS = sorted(ROOT.glob("docs/course/*.ipynb"))
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *NOTEBOOKS]
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


def parse_commands(text):
    """Yield (module, flags) for each command in a bash block, and for each complete command in inline code."""
    blocks = "".join(re.findall(r"```bash\n(.*?)```", text, re.S)).replace("\\\n", " ")
    inline = [x for x in re.findall(r"`(python \S+\.py[^`]*)`", text) if not re.search(r"\.\.\.|COMMAND", x)]
    for line in [*filter(None, blocks.splitlines()), *dict.fromkeys(inline)]:
        tokens = shlex.split(line, comments=True)
        script_indices = [i for i, token in enumerate(tokens) if token.endswith(".py")]  # skips torchrun's own flags
        assert script_indices or "pip install" in line or tokens[0] in ("pytest", "jupyter"), line
        if script_indices and "tests/" not in line:
            script, *flags = tokens[script_indices[0] :]
            yield Path(script).stem, flags


def write_annotated_datasets(root, annotated_scenes):
    """Write the captions and COCO files that the docs name, with the class names that their commands use."""
    images = annotated_scenes / "images"
    shutil.copytree(images, root / "val")
    shutil.copytree(images, root / "photos/disc", dirs_exist_ok=True)
    captions, boxes = ((annotated_scenes / name).read_text() for name in ("captions.csv", "boxes.json"))
    (root / "captions.csv").write_text(re.sub(r"(\d+\.png),", r"disc/\1,a bicycle or ", captions))
    boxes = boxes.replace('"star"', '"cat"').replace('"heart"', '"dog"')
    (root / "boxes.json").write_text(re.sub(r'"(\d+\.png)', r'"disc/\1', boxes))
    (root / "val.json").write_text(boxes)

    subset = json.loads(boxes)
    subset["images"] = subset["images"][:3]
    subset["annotations"] = [x for x in subset["annotations"] if x["image_id"] <= subset["images"][-1]["id"]]
    class_names = sorted(cfmvit.split_names(cfmvit.OV_COCO_BASE))
    subset["categories"] = [{"id": i, "name": name} for i, name in enumerate(class_names)]
    for name, split in product(["coco", "pennfudan"], ["train", "val"]):
        shutil.copytree(images, root / name / split)
        vit.write_atomic(root / name / f"instances_{split}.json", subset)


def write_checkpoints(root):
    """Write runs/my_run, and a torch.hub cache with the real CLIP and a random vit_tiny in place of dino_vits16."""
    hub = root / "hub/checkpoints"
    vit.write_atomic(hub / "dino_vits16.pth", vit.ViT(vit.BackboneConfig("vit_tiny", image_size=48)).state_dict())
    merges_path = vit.download_file("clip_merges.txt", cfmvit.CLIP_MERGES_URL, cfmvit.read_bpe_merges)
    for path in vit.get_pretrained_path("clip_vitb16"), merges_path:
        (hub / path.name).symlink_to(path.resolve())
    spec = vit.BackboneConfig("vit_nano", 8, 6, 32)
    checkpoint = {"format": 1, "spec": asdict(spec), "backbone": vit.ViT(spec).state_dict()}
    vit.write_atomic(root / "runs/my_run/checkpoint.pth", checkpoint)


@pytest.fixture(scope="module")
def workspace(photos, annotated_scenes, tmp_path_factory):
    """A directory with every input file that the docs assume. It also serves as TORCH_HOME."""
    root = tmp_path_factory.mktemp("workspace")
    for name in ("photos", "cifar", "imagenet", "imagenette", "new"):
        shutil.copytree(photos, root / name)
    write_annotated_datasets(root, annotated_scenes)
    for i, name in enumerate(["cat.png", "face.png", "cat.jpg", "dog.jpg", "street.jpg"]):
        vit.draw_scene(i, 128).image.save(root / name)
    eval.write_demo_data(root / "set", "parts")
    for name, source in {"cows": "images", "cars": "images", "true_masks": "parts", "true_parts": "parts"}.items():
        shutil.copytree(root / "set" / source, root / name)
    shutil.copy(root / "set/keypoints.json", root / "points.json")
    (root / "submissions/student").mkdir(parents=True)
    (root / "docs").symlink_to(ROOT / "docs")
    write_checkpoints(root)
    return root


def shrink_config(cfg):
    """Make a training run tiny, after its documented flags have been parsed and validated unchanged."""
    if not isinstance(cfg, vit.TrainConfig):
        return cfg
    overrides = dict(steps=1, batch_size_per_gpu=2, evaluations=1, num_workers=0, image_size=min(cfg.image_size, 64))
    overrides |= dict(arch="vit_nano") if cfg.pretrained_weights == "random" else {}
    overrides |= {key: min(getattr(cfg, key), 8) for key in ("scenes", "proposals", "out_dim") if hasattr(cfg, key)}
    return replace(cfg, **overrides)


def shrink_scenes(data):
    """Keep at most 240 training and 24 held-out samples of the synthetic scenes."""

    def truncate_dataset(dataset, max_count):
        samples = list(zip(dataset.sources, dataset.labels.tolist(), strict=True))[:max_count]
        return vit.ImageDataset(samples, dataset.resolution, cache_gb=1, is_train=dataset.is_train)

    if not isinstance(data.train.sources[0], int):
        return data
    return data._replace(train=truncate_dataset(data.train, 240), val=truncate_dataset(data.val, 24))


def patch_tiny_runs(monkeypatch):
    resolve_config, load_dataset = vit.resolve_config, vit.load_dataset
    monkeypatch.setattr(vit, "resolve_config", lambda *args: shrink_config(resolve_config(*args)))
    monkeypatch.setattr(vit, "load_dataset", lambda *args, **kwargs: shrink_scenes(load_dataset(*args, **kwargs)))
    monkeypatch.setattr(cfmvit, "TEST_SCENE_SEEDS", cfmvit.TEST_SCENE_SEEDS[:12])


@pytest.mark.extra
@parametrize_pages
def test_commands_and_examples_run(page, workspace, tmp_path, monkeypatch):
    text = read_markdown(page)
    commands, examples = list(parse_commands(text)), re.findall(r"```python\n(.*?)```", text, re.S)
    if not commands + examples:
        pytest.skip("has no commands")
    monkeypatch.chdir(shutil.copytree(workspace, tmp_path / "workspace", symlinks=True))
    monkeypatch.setenv("TORCH_HOME", ".")
    patch_tiny_runs(monkeypatch)
    for module, flags in commands:
        paths_before = set(Path().rglob("*"))
        importlib.import_module(module).main(flags)
        if module != "get_data":  # its output directories already exist in the workspace
            assert set(Path().rglob("*")) > paths_before, (module, flags)
    exec("\n".join(examples), {})


# Runs in the kernel after a notebook's first cell. `!python` then makes tiny runs in process, and raises on failure.
KERNEL_SETUP = f"""
sys.path += [os.getcwd(), os.path.abspath("docs"), {str(ROOT / "tests")!r}]
import importlib, pathlib, shlex, subprocess, pytest, vit, test_docs
assert pathlib.Path(vit.__file__).parent.samefile(".")
test_docs.patch_tiny_runs(pytest.MonkeyPatch())
importlib.import_module("dino").main(["--output_dir", "starters/dino"])

def run_shell_command(line):
    tokens = shlex.split(get_ipython().var_expand(line, depth=1))
    if tokens[1] == "-m":
        print(subprocess.check_output(tokens, text=True))
    else:
        importlib.import_module(pathlib.Path(tokens[1]).stem).main(tokens[2:])

get_ipython().system = run_shell_command
"""


@pytest.mark.extra
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_in_a_solved_handout(path, workspace, tmp_path, monkeypatch):
    """The last notebook runs as on a hosted service, beside handout.zip. The others run inside the handout."""
    import nbclient
    import nbformat

    handout = tmp_path / "handout"
    importlib.import_module("handout").main([str(handout)])
    for module in ROOT.glob("*.py"):
        shutil.copy(module, handout)
    for split in ("train", "test"):
        shutil.copytree(workspace / "cifar", handout / "cifar" / split)
    working_directory = handout / "docs/course"
    if path == NOTEBOOKS[-1]:
        working_directory = Path(shutil.make_archive(tmp_path / "hosted/handout", "zip", tmp_path, "handout")).parent
    monkeypatch.setenv("TORCH_HOME", str(workspace))
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.insert(1, nbformat.v4.new_code_cell(KERNEL_SETUP))
    nbclient.execute(notebook, cwd=working_directory, timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("Total: 10 of 10 points" in output.get("text", "") for output in outputs)
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 3


@parametrize_pages
def test_relative_links_and_anchors_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_markdown(page)):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], anchor


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/papers/*.md")), ids=lambda page: page.stem)
def test_paper_guide_identifiers_resolve(page):
    rows = re.search(r"\| In the paper.*?\n\n", page.read_text(), re.S)[0].strip().splitlines()[2:]
    modules = {name: importlib.import_module(name) for name in ("vit", "dino", "eval", "fractals", "cfmvit")}
    for name in re.findall(r"`([\w.]+)`", "".join(row.split("|")[2] for row in rows)):
        module, _, attribute_path = name.partition(".")
        if module not in modules:  # an unqualified name belongs to the guide's own module
            module, attribute_path = page.stem.replace("dense", "eval"), name
        assert operator.attrgetter(attribute_path)(modules[module])
