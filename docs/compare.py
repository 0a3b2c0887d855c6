"""Pre-train with every method on the same number of images, and evaluate each backbone by k-NN and by fine-tuning.

    python docs/compare.py photos runs/compare        # photos has one directory per class; run it again to resume

Flags other than those below, such as --device, are passed to every command.
"""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
import cfmvit
import dino
import eval
import fractals
import vit

MainFunction = Callable[[Sequence[str]], vit.Metrics]
VIT_FLAGS = ["--arch", "vit_nano", "--patch_size", "8", "--stride", "6"]
RESNET_FLAGS = ["--arch", "resnet18"]
RESNET_FINETUNE_FLAGS = ["--lr", "0.008"]  # the default is lower, since it is meant for released weights
UNTRAINED_FLAGS = ["--steps", "1", "--lr", "0"]


def write_captions(data_path: str, output_directory: Path) -> list[str]:
    """Write a caption for each image from its class name, and return the flags that name the caption files."""
    data = vit.load_dataset(data_path, 32, cache_gb=0, require_labels=True)
    flags = []
    for name, dataset in {"captions": data.train, "val_captions": data.val}.items():
        captions = [f"a photo of a {data.class_names[label]}." for label in dataset.labels]
        image_paths = [os.path.abspath(str(source)) for source in dataset.sources]
        csv_path = output_directory / f"{name}.csv"
        vit.write_atomic(csv_path, eval.format_csv(zip(image_paths, captions, strict=True)))
        flags += [f"--{name}", str(csv_path)]
    return flags


def main(argv: Sequence[str]) -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = vit.CommandLineParser(description=__doc__, formatter_class=formatter, allow_abbrev=False)
    parser.add_argument("data_path")
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("--steps", type=int, default=1000, help="pre-training steps; fine-tuning takes 30%% as many")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args, extra_flags = parser.parse_known_args(argv)
    vit.check_input(Path(args.data_path).is_dir(), f"data_path is {args.data_path}, but must be a directory.")
    data_flags = ["--data_path", args.data_path]
    size_flags = ["--image_size", "32", "--batch_size_per_gpu", "64"]
    methods: dict[str, tuple[MainFunction, list[str]]] = {
        "scratch": (vit.main, [*data_flags, *VIT_FLAGS, *UNTRAINED_FLAGS]),
        "supervised": (vit.main, [*data_flags, *VIT_FLAGS]),
        "dino": (dino.main, [*data_flags, *VIT_FLAGS]),
        "fractals": (fractals.main, VIT_FLAGS),
        "cfm": (
            lambda flags: cfmvit.main(["pretrain", *flags]),
            [*data_flags, *VIT_FLAGS, *write_captions(args.data_path, args.output_dir)],
        ),
        "scratch_resnet": (vit.main, [*data_flags, *RESNET_FLAGS, *UNTRAINED_FLAGS]),
        "dino_resnet": (dino.main, [*data_flags, *RESNET_FLAGS]),
    }

    def evaluate_method(name: str, seed: int) -> tuple[float, float]:
        """Pre-train with methods[name], and return the k-NN accuracy and the accuracy after fine-tuning."""
        directory = args.output_dir / f"{name}-{seed}"

        def run_stage(stage: str, main_function: MainFunction, *flags: str) -> vit.Metrics:
            return main_function([*flags, *extra_flags, "--seed", str(seed), "--output_dir", str(directory / stage)])

        pretrain, method_flags = methods[name]
        run_stage("pretrain", pretrain, *size_flags, "--evaluations", "0", "--steps", str(args.steps), *method_flags)

        input_flags = [*data_flags, "--pretrained_weights", str(directory / "pretrain")]
        finetune_steps = max(3 * args.steps // 10, 1)
        finetune_flags = ["--labels_per_class", "50", "--evaluations", "1", "--steps", str(finetune_steps)]
        if "resnet" in name:
            finetune_flags += RESNET_FINETUNE_FLAGS
        finetune_results = run_stage("finetune", vit.main, *input_flags, *size_flags, *finetune_flags)
        knn_results = run_stage("knn", eval.main, "knn", *input_flags)
        return knn_results["top1"], finetune_results["top1"]

    table = ["| Pre-training | k-NN, all labels | Fine-tuned on 50 a class |", "|---|---|---|"]
    for name in methods:
        columns = zip(*(evaluate_method(name, seed) for seed in args.seeds), strict=True)
        table.append(f"| {name} | " + " | ".join(", ".join(f"{x:.1f}" for x in column) for column in columns) + " |")
    print("\n".join(table))


if __name__ == "__main__":
    vit.run_cli(main)
