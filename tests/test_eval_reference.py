"""eval.py against scikit-learn, and with the released ViT-S/16 against the authors' code: `pytest -m extra`."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import eval

pytestmark = pytest.mark.extra


@pytest.fixture
def run_eval(tmp_path):
    return lambda *argv: eval.main([*map(str, argv), "--output_dir", str(tmp_path / "output")])


def test_kmeans_inertia_matches_scikit_learn():
    from sklearn.cluster import KMeans

    x = torch.randn(20, 16).repeat(50, 1) + torch.randn(1000, 16)
    inertia = (torch.cdist(x, eval.fit_kmeans(x, 8)).amin(dim=1) ** 2).sum()
    assert inertia == pytest.approx(KMeans(8, n_init=10, random_state=0).fit(x).inertia_, rel=0.015)


def test_pca_matches_scikit_learn():
    from sklearn.decomposition import PCA

    x = torch.randn(500, 6) @ torch.randn(6, 6) + 3
    (variances, axes), reference = eval.compute_pca(x - x.mean(dim=0)), PCA().fit(x.double())
    np.testing.assert_allclose(variances * 500 / 499, reference.explained_variance_, rtol=1e-3)
    np.testing.assert_allclose(abs(reference.components_ @ axes.numpy()), np.eye(6), atol=1e-3)


def test_nmi_and_ari_match_scikit_learn():
    from sklearn import metrics

    a, noise = np.random.default_rng(0).integers(5, size=(2, 900))
    b = (a + noise // 2) % 4
    counts = metrics.cluster.contingency_matrix(a, b)
    assert eval.compute_nmi(counts) == pytest.approx(metrics.normalized_mutual_info_score(a, b))
    assert eval.compute_ari(counts) == pytest.approx(metrics.adjusted_rand_score(a, b))


def test_logistic_regression_matches_scikit_learn():
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    labels = torch.arange(9000) % 3
    x = (torch.randn(9000, 5) + torch.randn(3, 5)[labels]) * torch.arange(1, 6) + 7
    reference = make_pipeline(StandardScaler(), LogisticRegression(C=1 / 100, tol=1e-8)).fit(x, labels)
    eval.fit_logistic_regression(classifier := torch.nn.Linear(5, 3), x.clone(), labels, penalty=100, max_iter=100)
    np.testing.assert_allclose(classifier(x).softmax(dim=1).detach(), reference.predict_proba(x), atol=5e-3)


@pytest.mark.parametrize("point_count", [300, 1797, 2600])
def test_tsne_trustworthiness_matches_scikit_learn(point_count):
    from sklearn.datasets import load_digits
    from sklearn.manifold import TSNE, trustworthiness

    digits = torch.tensor(load_digits().data).float()
    x = torch.nn.functional.normalize(digits[torch.arange(point_count) % 1797] + torch.randn(point_count, 64))
    actual, expected = (trustworthiness(x, y) for y in (eval.fit_tsne(x, 30), TSNE(random_state=0).fit_transform(x)))
    assert actual > expected - 0.003


@pytest.mark.slow
def test_knn_accuracy_matches_the_authors_code(run_eval, real_data):
    by_k = run_eval("knn", "--data_path", real_data / "imagenette")["by_k"]
    assert [by_k[k]["top1"] for k in (10, 20, 100)] == pytest.approx([96.4, 96.0, 96.4], abs=0.41)  # one image


@pytest.mark.slow
def test_davis_scores_match_the_authors_code(run_eval, real_data):
    results = run_eval("davis", "--data_path", real_data / "davis")
    assert [results[key] for key in ("jf", "j", "f")] == pytest.approx([81.964, 78.203, 85.725], abs=0.5)


def test_pck_matches_the_authors_code(run_eval, real_data):
    cars = real_data / "coseg/car"
    results = run_eval("match", "--data_path", cars / "images", "--keypoints", cars / "keypoints.json")
    assert [results["pck"], results["pck_same_position"]] == pytest.approx([68.9, 61.7], abs=0.5)


def test_car_parts_exceed_the_position_baseline(run_eval, real_data):
    cars = real_data / "coseg/car"
    results = run_eval("parts", "--data_path", cars / "images", "--masks", cars / "parts")
    for key in ("nmi", "ari", "nmi_foreground", "ari_foreground"):
        assert results[key] > results[f"{key}_position"] + 3


def write_cows(real_data, directory):
    shutil.copytree(real_data / "coseg/cow", directory)


def write_video_frames(real_data, directory):
    """Three sets: every fifth frame of each video."""
    for destination, source in {"images": "JPEGImages", "masks": "Annotations"}.items():
        for path in (real_data / "davis" / source).glob("480p/*/*[05].*"):
            (directory / destination / path.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, directory / destination / path.parent.name)


def write_pedestrians(real_data, directory):
    """Two sets of six: the largest person of every third validation image, padded by half their width on each side."""
    from pycocotools.coco import COCO

    coco = COCO(real_data / "pennfudan/annotations/instances_val.json")
    for i, entry in enumerate(list(coco.imgs.values())[:36:3]):
        people = coco.imgToAnns[entry["id"]]
        x, y, w, h = max(people, key=lambda person: person["area"])["bbox"]
        box = np.clip([x - w / 2, y - h / 8, x + 1.5 * w, y + 1.125 * h], 0, [entry["width"], entry["height"]] * 2)
        mask = Image.fromarray(np.any([coco.annToMask(person) for person in people], axis=0))
        photo = Image.open(real_data / "pennfudan/val" / entry["file_name"])
        for destination, image in {"images": photo, "masks": mask}.items():
            (directory / f"{destination}/{i % 2}").mkdir(parents=True, exist_ok=True)
            image.crop(box.tolist()).save(directory / f"{destination}/{i % 2}/{i}.png")


@pytest.mark.parametrize("write_data, minimum", [(write_cows, 82), (write_video_frames, 60), (write_pedestrians, 60)])
def test_cosegmentation_reaches_the_minimum_jaccard(write_data, minimum, run_eval, real_data, tmp_path):
    write_data(real_data, tmp_path / "data")
    results = run_eval("coseg", "--data_path", tmp_path / "data/images", "--masks", tmp_path / "data/masks")
    assert results["jaccard"] >= minimum
