"""The GPU tests that matter most, then the headline benchmark. It needs neither Ray nor a network."""

import subprocess
import sys

import torch

STEPS = [
    ["pytest", "-m", "gpu and essential", "tests/training/test_gpu.py"],
    ["benchmarks.train", "--only", "steady", "--batches", "16"],
]

if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("There is no GPU here that torch can use.")
    sys.exit(max([subprocess.run([sys.executable, "-m", *step]).returncode for step in STEPS]))
