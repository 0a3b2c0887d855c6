"""Run every command on a CUDA GPU, then the tests that need one, then the benchmark. Needs `pip install -e ".[dev]"`.

    python tests/check_gpu.py               # downloads DINO's ViT-S/16 and CLIP, 0.7 GB
    python tests/check_gpu.py --jobs 16     # more commands in parallel, on a large card

The exit status is 0 only if every command succeeded, and every score reached its minimum.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from multiprocessing.pool import ThreadPool
from pathlib import Path

ROOT = Path(__file__).parents[1]
SHORT = "--steps 3 --batch_size_per_gpu 2 --evaluations 0"
TORCHRUN = "-m torch.distributed.run --standalone --nproc_per_node gpu"
# (commands, key in the last one's results.json, its minimum). {} is the first command's output directory.
CHECKS = [
    ("cfmvit.py pretrain --steps 1000; cfmvit.py finetune --steps 200 --pretrained_weights {}", "box_ap50_novel", 40),
    ("dino.py --arch vit_small --steps 600 --evaluations 1", "knn_top1", 60),
    ("dino.py", "knn_top1", 90),
    ("dino.py --precision fp16", "knn_top1", 90),
    ("docs/course/simclr.py --steps 300", "knn_top1", 40),
    ("fractals.py --steps 300; vit.py --pretrained_weights {} --steps 300", "top1", 90),
    ("vit.py; eval.py predict --pretrained_weights {}", "images", 1),
    ("dino.py --pretrained_weights dino_vits16 --steps 20 --evaluations 1", "knn_top1", 50),
    (f"cfmvit.py {SHORT}; cfmvit.py detect --pretrained_weights {{}} --names star", "images", 1),
    (f"cfmvit.py finetune {SHORT} --scenes 9 --pretrained_weights clip_vitb16", "steps", 3),
    (f"cfmvit.py finetune {SHORT} --scenes 9 --pretrained_weights clip_vitb16 --preset paper", "steps", 3),
    (f"cfmvit.py pretrain {SHORT} --preset paper", "steps", 3),
    (f"dino.py {SHORT} --preset paper --arch resnet50 --optimizer lars --use_bn_in_head true", "steps", 3),
    *((f"{script}.py {SHORT} --preset paper", "steps", 3) for script in ("vit", "dino", "fractals")),
    (f"{TORCHRUN} dino.py --steps 20", "steps", 20),
    ("eval.py linear --preset paper --epochs 2", "top1", 10),
    *((f"eval.py {name}", "top1", 50) for name in ("knn", "linear", "predict")),
    ("eval.py davis", "jf", 50),
    ("eval.py coseg", "jaccard", 50),
    *(
        (f"eval.py {name}", "seconds", 0)
        for name in ["embedding", "retrieval", "features", "attention", "parts", "match", "pca", "filters", "copies"]
    ),
]


def run_python(arguments, **options):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, **options)


def run_check(commands, key, minimum):
    start_time = time.perf_counter()
    with tempfile.TemporaryDirectory() as directory:
        for index, command in enumerate(commands.split("; ")):
            output_directory = Path(directory, str(index))
            arguments = [argument.format(Path(directory, "0")) for argument in command.split()]
            arguments += ["--device", "cuda", "--num_workers", "2", "--output_dir", output_directory]
            process = run_python(arguments, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
            if process.returncode:
                print(f"FAILED {command}\n{process.stderr[-2000:]}", flush=True)
                return False
        score = json.loads((output_directory / "results.json").read_text())[key]
    status = "ok" if score >= minimum else f"FAILED, below {minimum}:"
    print(f"{status} {commands}: {key} {score:g}, in {time.perf_counter() - start_time:.0f} s", flush=True)
    return score >= minimum


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, default=2, help="commands in parallel; each may use 4 GB of GPU memory")
    with ThreadPool(parser.parse_args().jobs) as pool:
        tests = pool.apply_async(run_python, [["-m", "pytest", "-q", "-k", "cuda"]])
        passed = [*pool.starmap(run_check, CHECKS, chunksize=1), tests.get().returncode == 0]
    flags = f"dino --device cuda --precision bf16 --batch 64 --steps 60 --repeats 1 --workers {os.cpu_count() - 1}"
    passed.append(run_python(["tests/benchmark.py", *flags.split(), "--rows", "^(?!.*compiled)"]).returncode == 0)
    sys.exit(0 if all(passed) else f"{passed.count(False)} of {len(passed)} checks failed.")


if __name__ == "__main__":
    main()
