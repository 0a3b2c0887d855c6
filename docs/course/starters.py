"""Train the checkpoints that the assignments start from, into DIRECTORY/starters. It takes about five minutes.

python docs/course/starters.py DIRECTORY       # after handout.py; further flags are passed to every trainer
"""

import sys
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
import cfmvit
import dino
import vit


def main(argv: Sequence[str]) -> None:
    vit.check_input(argv and not argv[0].startswith("-"), str(__doc__))
    directory, *flags = argv
    dino_path, text_path, detector_path = (str(Path(directory, "starters", x)) for x in ("dino", "text", "detector"))
    dino.main(["--output_dir", dino_path, *flags])
    cfmvit.main(["pretrain", "--steps", "1000", "--output_dir", text_path, *flags])
    cfmvit.main(
        ["finetune", "--steps", "300", "--pretrained_weights", text_path, "--output_dir", detector_path, *flags]
    )


if __name__ == "__main__":
    vit.run_cli(main)
