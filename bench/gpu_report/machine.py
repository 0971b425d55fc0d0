"""Prints, as JSON, all that the report's results depend on: the GPU, the versions and the code."""

import hashlib
import json
import shutil
import subprocess
import sys

import torch

from bench import report
from bench.gpu_report.runner import ROOT

_CODE = ("ep_ops", "lowering", "meta", "bench", "tests/gpu", "tests/support")


def code_digest() -> str:
    """Of the files themselves: a GPU machine often gets a copy of the working tree, without git."""
    paths = [path for folder in _CODE for kind in ("py", "json") for path in (ROOT / folder).rglob(f"*.{kind}")]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()[:12]


def _driver() -> str:
    if shutil.which("nvidia-smi") is None:
        return "unknown"
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    return subprocess.run(query, capture_output=True, text=True).stdout.partition("\n")[0]


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU. To try the report without one, pass --rehearse.")
    setup = report.describe_machine(torch.device("cuda")) | {"driver": _driver(), "code": code_digest()}
    print(json.dumps({"setup": setup, "card": str(torch.cuda.get_device_properties().uuid)}))


if __name__ == "__main__":
    main()
