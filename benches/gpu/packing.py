"""Packs what a GPU machine without Rust or a network needs, and unpacks it there."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .llama_cpp import BUILD, PROGRAMS
from .suite import ROOT

BINARIES = ["reflexd", "cuda_kernels", "end_to_end"]
PACKED = ROOT / "target/gpu"
ARCHIVE = PACKED / "binaries.tar.xz"
PEER_ARCHIVE = PACKED / "llama.cpp.tar.xz"
PEER_COMMIT = PACKED / "llama.cpp.commit"

# The binaries share much of their code, which a dictionary of this size finds.
AS_ONE_STREAM = "--x86 --lzma2=preset=4,dict=128MiB"

# These are most of llama.cpp's bytes, and its two programs build without them.
PEER_LEAVES_OUT = [".git", "benches", "build", "docs", "examples", "media", "models", "tests"]
PEER_OPTIONS = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_CUDA=ON",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_OPENSSL=OFF",
    # It would download its web page.
    "-DLLAMA_USE_PREBUILT_UI=OFF",
]


def compile_binaries(profile: str) -> dict[str, Path]:
    command = ["cargo", "test", "--locked", "--workspace", "--no-run", "--profile", profile, "--message-format", "json"]
    messages = map(json.loads, subprocess.check_output(command, cwd=ROOT).splitlines())
    # The binary is also built as a unit test, under the same name.
    built = {
        message["target"]["name"]: Path(message["executable"])
        for message in messages
        if message.get("executable") and message["profile"]["test"] == (message["target"]["kind"] == ["test"])
    }
    return {name: built[name] for name in BINARIES}


def pack(archive: Path, folder: Path, *selection: str, xz_options: str = "-T0") -> None:
    archive.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-I", f"xz {xz_options}", "-cf", archive, "-C", folder, *selection], check=True)
    print(f"{archive} has {archive.stat().st_size / 2**20:.0f} MiB")


def pack_binaries(archive: Path, profile: str, xz_options: str = AS_ONE_STREAM) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, path in compile_binaries(profile).items():
            subprocess.run(["strip", "-o", Path(folder, name), path], check=True)
        pack(archive, Path(folder), *BINARIES, xz_options=xz_options)


def pack_peer(source: Path) -> None:
    """A CUDA build of llama.cpp is large and tied to a toolkit, so its source travels instead."""
    if not (source / "ggml/src/ggml-cuda").is_dir():
        sys.exit(f"{source} is not a checkout of llama.cpp")
    pack(PEER_ARCHIVE, source, *(f"--exclude=./{name}" for name in PEER_LEAVES_OUT), ".")
    # Without its history, its build would take this repository's commit for its own.
    commit = subprocess.run(["git", "-C", source, "rev-parse", "--short", "HEAD"], capture_output=True, text=True)
    PEER_COMMIT.write_text(commit.stdout.strip() or "unknown")


def unpack(archive: Path, folder: Path) -> None:
    if not archive.exists():
        sys.exit(f"{archive} is missing; `benches/gpu.sh --help` says how it is made")
    shutil.unpack_archive(archive, folder)


def fingerprint(binaries: Path) -> str:
    return hashlib.sha256((binaries / "reflexd").read_bytes()).hexdigest()


def build_peer() -> None:
    """Unpacking keeps the files' times, so a build that was cut short goes on where it stopped."""
    source = BUILD.with_name("source")
    unpack(PEER_ARCHIVE, source)
    if not shutil.which("cmake"):
        sys.exit("llama.cpp needs CMake and the CUDA toolkit to build")
    configure = ["cmake", "-S", str(source), "-B", str(BUILD), *PEER_OPTIONS]
    configure.append(f"-DLLAMA_BUILD_COMMIT={PEER_COMMIT.read_text()}")
    build = ["cmake", "--build", str(BUILD), "--parallel", str(len(os.sched_getaffinity(0))), "--target", *PROGRAMS]
    for command in (configure, build):
        if subprocess.run(command).returncode:
            sys.exit("llama.cpp did not build")
