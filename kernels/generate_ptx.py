"""Compile the kernels to crates/cuda/kernels.ptx, and check that ptxas takes them without spilling.
Needs no GPU.

    pip install --no-deps -r kernels/requirements.txt
    python kernels/generate_ptx.py [--check]

With --check nothing is written, and a stale file is an error.
"""

import argparse
import ctypes
import importlib.metadata
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

KERNELS = Path(__file__).resolve().parent
PTX = KERNELS.parent / "crates/cuda/kernels.ptx"
# `-default-device` lets lambdas and constructors go without `__device__`.
OPTIONS = [b"--gpu-architecture=compute_80", b"--std=c++17", b"-default-device", b"-I" + bytes(KERNELS)]
ARCHITECTURES = ["sm_80", "sm_86", "sm_90", "sm_120"]


def installed(package: str, name: str) -> str:
    files = importlib.metadata.files(package) or []
    return str(next(file.locate() for file in files if re.fullmatch(name, file.name)))


def compile_to_ptx() -> str:
    # NVRTC opens this by its bare name, which succeeds once it is loaded.
    ctypes.CDLL(installed("nvidia-cuda-nvrtc-cu12", r"libnvrtc-builtins\.so.*"))
    nvrtc = ctypes.CDLL(installed("nvidia-cuda-nvrtc-cu12", r"libnvrtc\.so.*"))
    program = ctypes.c_void_p()

    def read(what: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value.decode()

    source = (KERNELS / "all.cu").read_bytes()
    status = nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"all.cu", 0, None, None)
    status = status or nvrtc.nvrtcCompileProgram(program, len(OPTIONS), (ctypes.c_char_p * len(OPTIONS))(*OPTIONS))
    # Warnings count as errors.
    if (log := read("ProgramLog")) or status:
        sys.exit(log or f"NVRTC failed with status {status}")
    return read("PTX")


def assemble(architecture: str) -> str:
    """Returns how many registers each kernel takes."""
    command = [installed("nvidia-cuda-nvcc", "ptxas"), "-v", "-arch", architecture, "-o", os.devnull, str(PTX)]
    result = subprocess.run(command, capture_output=True, text=True)
    pattern = r"entry function '(\w+)'.*?(\d+) bytes spill stores.*?Used (\d+) registers"
    kernels = re.findall(pattern, result.stderr, re.DOTALL)
    if result.returncode or len(kernels) != PTX.read_text().count(".entry "):
        sys.exit(result.stderr)
    if spilling := [name for name, spilled, _ in kernels if int(spilled)]:
        sys.exit(f"these spill on {architecture}: {', '.join(spilling)}")
    return ", ".join(f"{name} {registers}" for name, _, registers in sorted(kernels))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    ptx = compile_to_ptx()
    if not check:
        PTX.write_text(ptx)
    elif PTX.read_text() != ptx:
        sys.exit(f"{PTX} is stale; run {Path(__file__).name}")
    with ThreadPoolExecutor() as pool:
        for architecture, registers in zip(ARCHITECTURES, pool.map(assemble, ARCHITECTURES), strict=True):
            print(f"registers on {architecture}: {registers}")


if __name__ == "__main__":
    main()
