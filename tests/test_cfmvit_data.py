"""cfmvit.py's data: caption tables, image paths, COCO files, the detection dataset and the synthetic scenes."""

import json
import os

import numpy as np
import pytest
import torch
from conftest import parse_config
from PIL import Image
from torchvision import ops

import cfmvit
import vit


def write_json(path, content):
    path.write_text(json.dumps(content))
    return str(path)


def touch_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).touch()


def make_coco(annotation, file_name="a.jpg"):
    """Return the contents of a COCO file with one image, one category and one annotation."""
    return {
        "images": [{"id": 1, "file_name": file_name}],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [{"id": 0, "image_id": 1, "category_id": 1} | annotation],
    }


# ------------------------------------------------ Captions


@pytest.fixture
def read_table(tmp_path):
    def read_table(text):
        (tmp_path / "captions.txt").write_bytes(text.encode())
        return cfmvit.read_caption_table(str(tmp_path / "captions.txt"))

    return read_table


def split_captions(directory, **paths):
    """Return the splits of directory/captions.csv, the skipped files and the metadata."""
    paths = {"data_path": directory, "captions": directory / "captions.csv"} | paths
    cfg = cfmvit.PretrainConfig(**{name: str(path) for name, path in paths.items()})
    skipped_files, metadata = set(), {}
    return cfmvit.split_caption_dataset(cfg, skipped_files, metadata), skipped_files, metadata


@pytest.mark.parametrize(
    "text",
    [
        'a.jpg,"A dog, a ""cat""; two"\na.jpg,"Pets, asleep"\nb c.png,Ein Bär\n',
        '\ufefffile,caption\r\n\r\na.jpg,"A dog, a ""cat""; two"\r\n,\r\na.jpg,"Pets, asleep"\r\nb c.png,Ein Bär',
        'Bild;Text\na.jpg;"A dog, a ""cat""; two"\n  \na.jpg;Pets, asleep\nb c.png;Ein Bär\n',
        'caption\timage\nA dog, a "cat"; two\ta.jpg\nPets, asleep\ta.jpg\nEin Bär\tb c.png\n',
        'image_name| number| comment\na.jpg| 0| A dog, a "cat"; two\na.jpg| 1| Pets, asleep\nb c.png| 0| Ein Bär',
        'a.jpg, "A dog, a ""cat""; two"\na.jpg, "Pets, asleep"\nb c.png, Ein Bär\n',
        'sep=;\nPets;;\n\nFile name;Caption;\na.jpg;"A dog, a ""cat""; two";\na.jpg;Pets, asleep;\nb c.png;Ein Bär;',
        ',text,path\n0,"A dog, a ""cat""; two",a.jpg\n1,"Pets, asleep",a.jpg\n2,Ein Bär,b c.png\n',
        'a.jpg#0\tA dog, a "cat"; two\r\na.jpg#1\tPets, asleep\r\nb c.png#0\tEin Bär\r\n',
    ],
)
def test_caption_table_formats_give_the_same_pairs(text, read_table):
    assert read_table(text) == [("a.jpg", 'A dog, a "cat"; two'), ("a.jpg", "Pets, asleep"), ("b c.png", "Ein Bär")]


@pytest.mark.parametrize("text", ['"a, b.jpg",one\nc.jpg,two', "a, b.jpg\tone\nc.jpg\ttwo"])
def test_first_row_with_a_comma_in_its_file_name_is_data(text, read_table):
    assert read_table(text) == [("a, b.jpg", "one"), ("c.jpg", "two")]


def test_quotes_in_a_tab_separated_table_may_be_literal(read_table):
    assert read_table('a.jpg\t"Stop" sign\n') == [("a.jpg", '"Stop" sign')]


@pytest.mark.parametrize("header", ["image,description,id", "image,caption,comment"])
def test_header_selects_the_caption_column(header, read_table):
    assert read_table(f"{header}\na.jpg,a dog,blurry") == [("a.jpg", "a dog")]


@pytest.mark.parametrize(
    "content, message",
    [
        (b"", "captions.csv.*header"),
        (b"a.jpg,one\na.jpg,two, three\n", "Row 2 .* 3 columns"),
        (b"a.jpg,one\n" * 50 + b"a.jpg,two, three\n", "Row 51 .* 3 columns"),
        (b"a.jpg,B\xe4r\n", "captions.csv.*UTF-8"),
        ("a.jpg,one".encode("utf-16"), "captions.csv.*UTF-8"),
        ("a.jpg,one".encode("utf-16-le"), "captions.csv.*UTF-8"),
        (b"a,one\nb,two\n", "captions.csv.*header"),
        (b"one,a.jpg\ntwo,a.jpg\n", "captions.csv.*header"),
        (b"file,caption\na.jpg,one\nfile,caption\na.jpg,two\n", "image 'file'"),
        (b"a.jpg#0\tone\na.jpg#1 two\n", "image 'a.jpg#1 two'"),
        (b"file,caption\na.jgp,one\na.jpg,two\n", "image 'a.jgp'"),
        (b"file,caption,\na.jpg,one, two\n", "Row 2 .* 3 columns"),
        (b"file,caption,caption\na.jpg,one,two\n", "'caption', 'caption'"),
        (b"image,description,comment\na.jpg,one,two\n", "'description', 'comment'"),
        (b"image,title,comment\na.jpg,one,two\n", "'comment', 'title'"),
        (b"a.jpg#0\tone\t0.93\n", r"2 columns.*0\.93"),
        (b"image,title,id\na.jpg,,7\n", "3 columns.*header"),
        (b'a.jpg\t"Happy\na.jpg\ttwo\na.jpg\ta screen of 27"\n', "Row 1 .*quote"),
        (b"x,y,z\na.jpg,1,2\n", "3 columns.*header"),
        (b"a.jpg,one\nb.jpg,two\n", "image 'b.jpg'"),
        (b"a.jpg,one\na.jpg,\n", "'a.jpg'.*empty"),
        (b'a.jpg,"one\na.jpg,two\n', "captions.csv.*quote"),
    ],
)
def test_malformed_caption_table_is_rejected(content, message, tmp_path):
    touch_files(tmp_path, "a.jpg")
    (tmp_path / "captions.csv").write_bytes(content)
    with pytest.raises(vit.InputError, match=message):
        split_captions(tmp_path)


@pytest.mark.parametrize("file_name", [0.5, []])
def test_non_string_file_name_is_rejected(file_name, tmp_path):
    with pytest.raises(vit.InputError, match="a.json"):
        cfmvit.read_captions(write_json(tmp_path / "a.json", make_coco({"caption": "a"}, file_name)))


def test_non_string_caption_is_rejected_with_its_image(tmp_path):
    with pytest.raises(vit.InputError, match="a.jpg.*None"):
        cfmvit.read_captions(write_json(tmp_path / "a.json", make_coco({"caption": None})))


@pytest.fixture(params=["flickr8k", "flickr30k"])
def write_flickr_captions(request, tmp_path):
    """A function that writes 40 valid rows and n invalid ones, and returns the files that should be skipped."""
    header, row, invalid_row, skipped_files = {
        "flickr8k": ("", "{}#0\tA dog", "3.jpg.1#0\tA dog", {"3.jpg.1"}),
        "flickr30k": ("image_name| comment_number| comment\n", "{}| 0| A dog", "3.jpg| 4   A dog runs .", set()),
    }[request.param]
    for i in range(40):
        (tmp_path / f"{i}.jpg").write_text(str(i))

    def write_captions(invalid_count):
        rows = [row.format(f"{i}.jpg") for i in range(40)] + invalid_count * [invalid_row]
        (tmp_path / "captions.csv").write_text(header + "\n".join(rows))
        return skipped_files

    return write_captions


def test_a_few_invalid_rows_are_skipped_and_counted(write_flickr_captions, tmp_path):
    expected_files = write_flickr_captions(1)
    (train, val), skipped_files, metadata = split_captions(tmp_path)
    assert [captions for _, captions in train + val] == [["A dog"]] * 40
    assert metadata == {"caption_rows_skipped": 1} and skipped_files == expected_files


def test_over_5_percent_invalid_rows_are_rejected(write_flickr_captions, tmp_path):
    write_flickr_captions(3)
    with pytest.raises(vit.InputError, match="3.jpg.* 3 of 43"):
        split_captions(tmp_path)


@pytest.mark.parametrize("extra_files", [[], ["train/b.jpg"]])
def test_listed_validation_image_in_another_directory_is_not_trained_on(extra_files, tmp_path):
    touch_files(tmp_path, "train/a.jpg", "val/b.jpg", *extra_files)
    (tmp_path / "captions.csv").write_text("a.jpg,one\nb.jpg,two")
    (tmp_path / "val.txt").write_text("b.jpg")
    paths = dict(data_path=tmp_path / "train", val_list=tmp_path / "val.txt", val_data_path=tmp_path / "val")
    splits, _, _ = split_captions(tmp_path, **paths)
    assert [[captions for _, captions in split] for split in splits] == [[["one"]], [["two"]]]


# ------------------------------------------------ Image paths and class names


def test_foreign_paths_are_resolved_by_unique_base_names(tmp_path):
    touch_files(tmp_path, "x.jpg", "deep/y.jpg", "a/twice.jpg", "b/twice.jpg", "shared.jpg")
    expected = {"/data/upload/1/x.jpg": "x.jpg", "..\\..\\media\\y.jpg": "deep/y.jpg"}
    ambiguous = ["/data/twice.jpg", "1/shared.jpg", "2/shared.jpg"]
    paths = cfmvit.resolve_image_paths(str(tmp_path), [*expected, *ambiguous])
    assert paths == {name: str(tmp_path / path) for name, path in expected.items()}


def test_base_names_are_not_used_if_any_listed_path_exists(tmp_path):
    touch_files(tmp_path, "x.jpg", "deep/y.jpg")
    assert list(cfmvit.resolve_image_paths(str(tmp_path), ["x.jpg", "a/y.jpg"])) == ["x.jpg"]


def test_path_is_resolved_in_either_unicode_form(tmp_path):
    touch_files(tmp_path, "e\u0301.jpg")
    paths = cfmvit.resolve_image_paths(str(tmp_path), ["\xe9.jpg"])
    assert os.path.samefile(paths["\xe9.jpg"], tmp_path / "e\u0301.jpg")


def test_class_names_are_aligned_to_the_known_spelling():
    ground_truth = cfmvit.Annotations([], {"Traffic_light": 1, "K": 2, "k": 3, "cat": 4})
    aligned = cfmvit.align_class_names(ground_truth, ["traffic light", "k", "K"])
    assert aligned.category_ids == {"traffic light": 1, "K": 2, "k": 3, "cat": 4}


def test_base_classes_that_differ_only_in_case_stay_distinct():
    assert cfmvit.resolve_class_names(None, cfmvit.DetectorBundle(None, None, ["K", "k"]), {}) == ["K", "k"]


# ------------------------------------------------ COCO files


@pytest.mark.parametrize(
    "mask",
    [[0, 0, 9, 0, 9, 9], [[0, 0, 9, 0, 9, 9, 5]], [[0, 0, 9, 0, 9, "x"]], "none", {"size": [99, 99], "counts": [3]}],
)
def test_malformed_mask_is_rejected_when_annotations_are_read(mask, tmp_path):
    Image.new("RGB", (99, 99)).save(tmp_path / "a.jpg")
    path = write_json(tmp_path / "a.json", make_coco({"bbox": [0, 0, 10, 10], "segmentation": mask}))
    with pytest.raises(vit.InputError, match="annotation 0 of a.jpg"):
        cfmvit.read_annotations(path, str(tmp_path))


def test_ov_coco_has_48_base_and_17_novel_classes(real_data):
    ground_truth = cfmvit.read_annotations(str(real_data / "coco/annotations/instances_val2017.json"), None)
    split = cfmvit.split_base_novel(ground_truth, "ov-coco")
    novel_ids = [x for name, x in split.category_ids.items() if name not in split.base_classes]
    dropped_ids = [x for name, x in ground_truth.category_ids.items() if name not in split.category_ids]
    assert len(split.category_ids) == 65
    assert novel_ids == [5, 6, 17, 18, 21, 22, 28, 32, 36, 41, 47, 49, 61, 63, 76, 81, 87]
    assert dropped_ids == [10, 11, 13, 14, 37, 39, 40, 43, 46, 58, 64, 67, 77, 88, 89]


def test_serialized_list_returns_its_items():
    items = [[], {"objects": [{"bbox": [0.1, 2, 3, 1e-9]}], "neg_category_ids": {3, 4}}, "狗"]
    serialized = cfmvit.SerializedList(map(cfmvit.serialize_item, items))
    assert list(serialized) == items
    assert serialized[-1] == serialized[torch.tensor(2)] == "狗"


@pytest.mark.parametrize("results", [[[], [{"score": 1}, {"score": 2}], [], [{"score": 3}]], [[]]])
def test_results_json_is_one_flat_array(results):
    assert json.loads("".join(cfmvit.encode_results_json(results))) == sum(results, [])


# ------------------------------------------------ The detection dataset


@pytest.fixture(params=range(30))
def jittered_batch(request):
    """One image of a white L, which is also annotated as a crowd, as another category and with an empty box."""
    pixels = np.zeros((90, 150, 3), np.uint8)
    pixels[20:70, 30:60] = pixels[50:70, 30:110] = 255
    x = cfmvit.mask_to_annotation(pixels[..., 0] > 0) | {"category_id": 7}
    objects = [x, x | {"iscrowd": 1}, x | {"category_id": 8}, x | {"bbox": [5, 5, 0, 9]}]
    record = dict(id=0, source=pixels, width=150, height=90, objects=objects)
    cfg = cfmvit.DetectorConfig(image_size=128, jitter_scale=(0.4, 2), mask_pool=7)
    return cfmvit.DetectionDataset([record], {7: 1}, cfg)[torch.tensor([[0, request.param]])]


def test_dataset_drops_crowds_other_categories_and_empty_boxes(jittered_batch):
    assert jittered_batch.labels.tolist() == [1]


def test_jittered_image_is_padded_with_the_background_color(jittered_batch):
    [(width, height)] = jittered_batch.image_sizes.int().tolist()
    red = jittered_batch.images[0, 0]
    assert (red[height:] == 124).all() and (red[:, width:] == 124).all()


def test_jittered_box_is_clipped_to_the_image(jittered_batch):
    [(width, height)] = jittered_batch.image_sizes.int().tolist()
    assert torch.equal(jittered_batch.boxes, ops.clip_boxes_to_image(jittered_batch.unclipped_boxes, (height, width)))


def test_jittered_mask_stays_on_its_object(jittered_batch):
    whole_image = torch.tensor([[0.0, 0, 128, 128]])
    mask = cfmvit.compute_mask_targets(jittered_batch, torch.tensor([0]), whole_image, 128)[0, 0] > 0
    is_white = jittered_batch.images[0, 2] > 127
    assert (mask & is_white).sum() / (mask | is_white).sum() > 0.9


@pytest.mark.parametrize("scale, expected_size", [(0.1, (20, 5)), (1, (200, 50)), (2, (200, 100))])
def test_large_scale_jitter_resizes_then_crops(scale, expected_size):
    crop, _, _ = cfmvit.apply_large_scale_jitter(Image.new("RGB", (400, 100)), 200, scale, (0, 0))
    assert crop.size == expected_size


def test_large_scale_jitter_shifts_only_along_a_cropped_axis():
    _, _, corner = cfmvit.apply_large_scale_jitter(Image.new("RGB", (400, 100)), 200, 2, (1, 1))
    assert corner.tolist() == [200, 0]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_boxes_and_masks_follow_exif_rotation(orientation, tmp_path):
    upright = np.zeros((600, 900), np.uint8)
    upright[100:300, 150:600] = 255
    upright[200:300, 150:375] = 0  # a notch, so that a flipped mask would differ
    stored = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]]
    stored += [upright.T, upright.T[::-1], upright.T[::-1, ::-1], upright.T[:, ::-1]]
    exif = Image.Exif()
    exif[0x0112] = orientation
    (tmp_path / "sub").mkdir()
    Image.fromarray(stored[orientation - 1]).save(tmp_path / "sub/a.jpg", exif=exif)
    polygon = [150, 100, 600, 100, 600, 300, 375, 300, 375, 200, 150, 200]
    content = make_coco({"bbox": [150, 100, 450, 200], "segmentation": [polygon]}, "sub\\a.jpg")
    records = cfmvit.read_annotations(write_json(tmp_path / "a.json", content), str(tmp_path)).images
    batch = cfmvit.DetectionDataset(records, {1: 1}, cfmvit.DetectorConfig(image_size=72))[torch.tensor([0])]
    assert batch.boxes.tolist() == [[12, 8, 48, 24]]
    crop = torch.nn.functional.interpolate(batch.images[:, :1, 8:24, 12:48].float(), batch.masks.shape[2:])
    assert ((crop > 127) == (batch.masks > 127)).float().mean() > 0.97


# ------------------------------------------------ Synthetic scenes


def test_scene_vocabulary_is_that_of_the_captions():
    captions = [text for seed in range(300) for text in cfmvit.generate_scene_captions(seed)]
    assert sorted(cfmvit.build_vocabulary(captions)) == sorted(cfmvit.SCENE_VOCABULARY)


def test_scene_caption_names_every_drawn_object():
    for seed in range(30):
        caption, _ = cfmvit.generate_scene_captions(seed)
        _, objects = cfmvit.draw_scene(seed, 48, max_count=2)
        assert all(f"{pattern} {shape}" in caption for shape, pattern, _ in objects)


def test_scene_color_and_position_are_independent_of_the_shape():
    features, shapes = [], []
    for seed in range(1200):
        pixels, [(shape, _, mask)] = cfmvit.draw_scene(seed, 24, max_count=2, count=1)
        features.append([*pixels[mask].max(axis=0), *np.median(pixels[~mask], axis=0), mask.nonzero()[1].mean()])
        shapes.append(shape)
    z_scores = (np.array(features) - np.mean(features, axis=0)) / np.std(features, axis=0)
    assert len(set(shapes)) == 12
    assert max(abs(z_scores[np.array(shapes) == shape].mean(axis=0)).max() for shape in set(shapes)) < 0.4


def test_training_scenes_cannot_reach_the_test_seeds():
    with pytest.raises(vit.InputError, match="--scenes"):
        parse_config(cfmvit.DetectorConfig, f"--scenes {cfmvit.TEST_SCENE_SEEDS[0] + 1}")
