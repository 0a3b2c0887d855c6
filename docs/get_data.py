"""Download a real dataset that the README and the course use, into a directory of the same name.

python docs/get_data.py cifar        # 12,000 images of CIFAR-10, from a download of 170 MB
python docs/get_data.py coco         # 396 images of COCO 2017 with their boxes and masks: 320 MB
python docs/get_data.py pennfudan    # 170 images of pedestrians with their masks: 54 MB

Each dataset has its authors' terms of use. docs/results.md gives the credits.
"""

import json
import sys
import zipfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import cfmvit
import vit

URLS = {
    "coco": "https://s3.amazonaws.com/images.cocodataset.org",
    "pennfudan": "https://www.cis.upenn.edu/~jshi/ped_html/PennFudanPed.zip",
}
COCO_SUBSET_PATH = Path(__file__).with_name("coco-cut.json")  # {split: image ids}


def download_url(url: str, path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with vit.wrap_errors(f"Cannot download {url}"):
        torch.hub.download_url_to_file(url, str(path), progress=path.suffix == ".zip")
    return path


def write_cifar(directory: Path) -> None:
    """Write the first 1,000 training images and the first 200 test images of each class."""
    train, test, _ = vit.read_cifar("cifar10")
    for split, samples, max_count in [("train", train, 1000), ("test", test, 200)]:
        class_counts = Counter[str]()
        for pixels, class_name in samples:
            if class_counts[class_name] < max_count:
                path = directory / split / class_name / f"{class_counts[class_name]:04}.jpg"
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(path)
            class_counts[class_name] += 1


def write_coco(directory: Path) -> None:
    """Write the images that COCO_SUBSET_PATH lists, which cover all 80 classes, and their annotations."""
    url = f"{URLS['coco']}/annotations/annotations_trainval2017.zip"
    with zipfile.ZipFile(download_url(url, directory.with_suffix(".zip"))) as archive:
        originals = [json.loads(archive.read(f"annotations/instances_{name}2017.json")) for name in ("train", "val")]
    for split, id_list in vit.read_json(COCO_SUBSET_PATH).items():
        image_ids = set(id_list)
        images = [image for original in originals for image in original["images"] if image["id"] in image_ids]
        annotations = [x for original in originals for x in original["annotations"] if x["image_id"] in image_ids]
        for image in vit.track_progress(images, "Downloading"):
            *_, original_split, name = image["coco_url"].split("/")
            download_url(f"{URLS['coco']}/{original_split}/{name}", directory / split / name)
        subset = originals[0] | {"images": images, "annotations": annotations}  # keeps the categories and licenses
        vit.write_atomic(directory / f"instances_{split}.json", json.dumps(subset))


def write_pennfudan(directory: Path) -> None:
    """Write the images at up to 288 px, and their masks in COCO format. Every fourth image is for validation."""
    splits: dict[str, Any] = {split: {"images": [], "annotations": []} for split in ("train", "val")}
    with zipfile.ZipFile(download_url(URLS["pennfudan"], directory.with_suffix(".zip"))) as archive:
        paths = [path for path in map(Path, archive.namelist()) if path.full_match("PennFudanPed/PNGImages/*.png")]
        for image_id, name in enumerate(sorted(path.stem for path in paths), 1):
            split = "train" if image_id % 4 else "val"
            image = Image.open(archive.open(f"PennFudanPed/PNGImages/{name}.png")).convert("RGB")
            image.thumbnail((288, 288), Image.Resampling.LANCZOS)
            vit.write_atomic(directory / split / f"{name}.jpg", image)
            width, height = image.size
            splits[split]["images"].append(dict(id=image_id, file_name=f"{name}.jpg", width=width, height=height))

            mask_image = Image.open(archive.open(f"PennFudanPed/PedMasks/{name}_mask.png"))
            instance_map = np.asarray(mask_image.resize(image.size, Image.Resampling.NEAREST))  # 0 is the background
            annotations = splits[split]["annotations"]
            for instance_id in np.unique(instance_map[instance_map > 0]):
                annotation = dict(id=len(annotations) + 1, image_id=image_id, category_id=1, iscrowd=0)
                annotations.append(annotation | cfmvit.mask_to_annotation(instance_map == instance_id))
    for split, content in splits.items():
        content["categories"] = [{"id": 1, "name": "person"}]
        vit.write_atomic(directory / f"instances_{split}.json", json.dumps(content))


DATASET_WRITERS = {"cifar": write_cifar, "coco": write_coco, "pennfudan": write_pennfudan}


def main(argv: Sequence[str]) -> None:
    vit.check_input(len(argv) == 1 and argv[0] in DATASET_WRITERS, str(__doc__))
    [name] = argv
    if Path(name).exists():
        print(f"The directory {name} already exists, and is unchanged.")
        return
    with TemporaryDirectory(prefix=".partial-", dir=".") as staging_directory:  # a failure leaves no partial dataset
        temporary_path = Path(staging_directory, name)
        DATASET_WRITERS[name](temporary_path)
        temporary_path.rename(name)
    print(f"The images are in the directory {name}.")


if __name__ == "__main__":
    vit.run_cli(main)
