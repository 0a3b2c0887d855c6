"""docs/get_data.py, on local files in the layouts of the real downloads."""

import json
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT
from PIL import Image

import cfmvit
import vit

sys.path.append(str(ROOT / "docs"))
import get_data


@pytest.fixture(autouse=True)
def use_empty_working_directory(tmp_path, monkeypatch):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")


def mock_cifar(monkeypatch, sample_count):
    """Image i has the gray level i // 10, and classes alternate. The test split starts at image 1,000."""
    samples = [(np.full((32, 32, 3), i // 10, np.uint8), ["cat", "ship"][i % 2]) for i in range(sample_count)]
    monkeypatch.setattr(vit, "read_cifar", lambda name: (samples, samples[1000:], name))


def test_cifar_keeps_the_first_images_of_each_class(monkeypatch):
    mock_cifar(monkeypatch, 2100)
    get_data.main(["cifar"])
    train, test, _ = vit.read_image_directory(Path("cifar"))
    assert (len(train), len(test)) == (2000, 400)
    assert Image.open("cifar/test/ship/0199.jpg").getpixel((0, 0)) == (139, 139, 139)  # image 1,399


def test_existing_directory_is_not_overwritten(monkeypatch):
    mock_cifar(monkeypatch, 2)
    get_data.main(["cifar"])
    Path("cifar/train/ship/0000.jpg").write_text("edited")
    get_data.main(["cifar"])
    assert Path("cifar/train/ship/0000.jpg").read_text() == "edited"


def test_coco_matches_the_subset_of_the_documented_scores(real_data, tmp_path, monkeypatch):
    subset, mirror = real_data / "coco_wide", tmp_path / "mirror"
    splits = {name: vit.read_json(subset / f"annotations/instances_{name}2017.json") for name in ("train", "val")}
    for name in ("train2017", "val2017", "annotations"):
        (mirror / name).mkdir(parents=True)
    with zipfile.ZipFile(mirror / "annotations/annotations_trainval2017.zip", "w") as archive:
        for name, content in splits.items():
            unlisted_image = {"id": 1, "coco_url": "train2017/not-in-the-subset.jpg"}
            superset = content | {"images": [*content["images"], unlisted_image]}
            archive.writestr(f"annotations/instances_{name}2017.json", json.dumps(superset))
            for image in content["images"]:
                shutil.copy(subset / f"{name}2017" / image["file_name"], mirror / image["coco_url"].split("/")[-2])
    monkeypatch.setitem(get_data.URLS, "coco", mirror.as_uri())
    get_data.main(["coco"])
    for name, expected in splits.items():
        actual = vit.read_json(f"coco/instances_{name}.json")
        assert (actual["images"], actual["annotations"]) == (expected["images"], expected["annotations"])
        assert {path.name for path in Path("coco", name).iterdir()} == {x["file_name"] for x in expected["images"]}


def test_failed_download_names_the_url_and_leaves_no_files(tmp_path, monkeypatch):
    monkeypatch.setitem(get_data.URLS, "pennfudan", (tmp_path / "missing.zip").as_uri())
    with pytest.raises(vit.InputError, match=r"file://\S+/missing\.zip"):
        get_data.main(["pennfudan"])
    assert not list(Path().iterdir())


def test_pennfudan_is_split_resized_and_converted_to_coco(tmp_path, monkeypatch):
    instance_map = np.zeros((288, 576), np.uint8)
    instance_map[20:100, 40:60] = 1
    instance_map[100:200, 300:400] = 2
    with zipfile.ZipFile(tmp_path / "mirror.zip", "w") as archive:
        archive.mkdir("PennFudanPed/PNGImages")
        for i in range(1, 6):
            for name in (f"PNGImages/FudanPed{i:05}.png", f"PedMasks/FudanPed{i:05}_mask.png"):
                with archive.open(f"PennFudanPed/{name}", "w") as file:
                    Image.fromarray(instance_map).save(file, "PNG")
    monkeypatch.setitem(get_data.URLS, "pennfudan", (tmp_path / "mirror.zip").as_uri())
    get_data.main(["pennfudan"])
    assert len(cfmvit.read_annotations("pennfudan/instances_train.json", "pennfudan/train").images) == 4
    [image] = cfmvit.read_annotations("pennfudan/instances_val.json", "pennfudan/val").images
    assert (image["file_name"], image["width"], image["height"]) == ("FudanPed00004.jpg", 288, 144)
    assert [x["bbox"] for x in image["objects"]] == [[20, 10, 10, 40], [150, 50, 50, 50]]
    areas = [cfmvit.compute_mask_area(cfmvit.annotation_to_intervals(x, image)) for x in image["objects"]]
    assert areas == [400, 2500]
