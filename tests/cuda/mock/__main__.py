"""``python -m tests.cuda.mock COMMAND...``: builds the mock for this environment, and runs the command under it."""

import hashlib
import os
import pathlib
import re
import signal
import subprocess
import sys
import sysconfig
import tempfile

from tests.cuda.mock import FOLDER

HERE = pathlib.Path(__file__).parent
PACKAGES = pathlib.Path(sysconfig.get_path("platlib"))


def other_functions(toolkit):
    """C source for each function that the mock may lack. Those of cuBLAS succeed; any other fails, and says so."""

    def exported(library, prefix):
        listing = subprocess.run(["nm", "-D", "--defined-only", library], capture_output=True, text=True, check=True)
        return set(re.findall(rf" [TW] ({prefix}\w+)", listing.stdout))

    header = (toolkit / "include/cuda.h").read_text()
    lacking = set(re.findall(r"(?:CUDAAPI|#define +cu\w+ +(?:__CUDA_API_PT..\()?) *(cu[A-Z]\w+)", header))
    lacking |= exported(next(toolkit.glob("lib/libcudart.so.*")), "cuda")
    lacking |= exported(PACKAGES / "nvidia/nccl/lib/libnccl.so.2", "nccl")
    bodies = {name: f'mockLacks("{name}")' for name in lacking}
    for library in toolkit.glob("lib/libcublas*.so.*"):
        bodies |= dict.fromkeys(exported(library, "cublas"), "0")
    lines = [f"__attribute__((weak)) int {name}(void) {{ return {body}; }}" for name, body in sorted(bodies.items())]
    return "\n".join(["int mockLacks(const char*);", *lines])


def build():
    """The folder that holds the mock, as ``libcuda.so.1``."""
    runtime = next(PACKAGES.glob("nvidia/cu[0-9]*/lib/libcudart.so.*"), None)
    if runtime is None:
        sys.exit(f"The mock needs a build of torch for CUDA 13 or newer, and {sys.executable} has none.")
    toolkit = runtime.parents[1]
    sources = [*sorted(HERE.glob("*.h")), HERE / "mock.cpp", HERE / "__main__.py", toolkit / "include/cuda.h"]
    headers = sorted((toolkit / "include").iterdir())
    digest = hashlib.sha256(b"".join([*map(pathlib.Path.read_bytes, sources), *map(bytes, headers)])).hexdigest()[:16]
    folder = HERE.parents[2] / "build" / f"cuda-mock-{digest}"
    if not (folder / "libcuda.so.1").exists():
        (folder / "include").mkdir(parents=True, exist_ok=True)
        (folder / "lib64").mkdir(exist_ok=True)
        # As much of a toolkit as Inductor's C++ wrapper needs. Only Triton brings the compiler's own headers.
        links = {f"include/{path.name}": path for path in headers}
        links.setdefault("include/crt", PACKAGES / "triton/backends/nvidia/include/crt")
        links |= {"libcuda.so": "libcuda.so.1", "lib64/libcuda.so": "../libcuda.so.1"}
        for name, target in links.items():
            (folder / name).unlink(missing_ok=True)
            (folder / name).symlink_to(target)
        (folder / "others.c").write_text(other_functions(toolkit))
        flags = ["-std=c++17", "-Wall", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-isystem", "include"]
        subprocess.run(["gcc", "-c", "-fPIC", "others.c"], cwd=folder, check=True)
        subprocess.run(["g++", *flags, HERE / "mock.cpp", "others.o", "-o", "partial"], cwd=folder, check=True)
        (folder / "partial").replace(folder / "libcuda.so.1")
    return folder


def main(command):
    if not command:
        sys.exit(__doc__)
    folder = build()
    with tempfile.TemporaryDirectory() as messages:
        environment = os.environ | {
            FOLDER: messages,
            "LD_PRELOAD": str(folder / "libcuda.so.1"),
            "TRITON_LIBCUDA_PATH": str(folder),
            "CUDA_HOME": str(folder),
            "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1",
        }
        with subprocess.Popen(command, env=environment) as process:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the command too
            signal.signal(signal.SIGTERM, lambda *_: process.terminate())
            return process.wait()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
