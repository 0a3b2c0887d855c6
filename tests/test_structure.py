"""The five modules: what they import, what vit.py exports, and what importing them changes."""

import ast
import importlib
import os
import sys
import warnings

import pytest
import torch
from conftest import ROOT
from PIL import Image

import vit

CLIENT_MODULES = ["dino", "cfmvit", "fractals", "eval"]
MODULES = ["vit", *CLIENT_MODULES]


def parse_nodes(module_name):
    return list(ast.walk(ast.parse((ROOT / f"{module_name}.py").read_bytes())))


def test_project_has_five_modules():
    assert {path.stem for path in ROOT.glob("*.py")} == set(MODULES)


@pytest.mark.parametrize("module_name", MODULES)
def test_module_imports_only_vit_and_the_six_dependencies(module_name):
    nodes = parse_nodes(module_name)
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    allowed = {"vit", "torch", "torchvision", "numba", "numpy", "PIL", "tqdm"} | sys.stdlib_module_names
    assert {name.partition(".")[0] for name in names} <= allowed


@pytest.mark.parametrize("module_name", CLIENT_MODULES)
def test_module_uses_only_exported_names_of_vit(module_name):
    used_names = set()
    for node in parse_nodes(module_name):
        match node:
            case ast.ImportFrom(module="vit"):
                used_names.update(alias.name for alias in node.names)
            case ast.Attribute(value=ast.Name(id="vit")):
                used_names.add(node.attr)
    assert used_names and used_names - set(vit.__all__) == set()


def test_every_exported_name_exists():
    assert [name for name in vit.__all__ if not hasattr(vit, name)] == []


def get_global_state():
    return {
        "Pillow's pixel limit": Image.MAX_IMAGE_PIXELS,
        "warnings filters": list(warnings.filters),
        "environment": dict(os.environ),
        "random state": torch.get_rng_state().tolist(),
    }


def test_importing_the_modules_changes_no_global_state(monkeypatch):
    """The dependencies stay imported, so only the five modules' own code runs again."""
    for name in MODULES:
        importlib.import_module(name)
    for name in MODULES:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 12345)  # an earlier test may have decoded an image
    with warnings.catch_warnings():
        warnings.resetwarnings()
        expected = get_global_state()
        for name in MODULES:
            importlib.import_module(name)
        assert get_global_state() == expected
