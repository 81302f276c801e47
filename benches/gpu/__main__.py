"""Check and measure reflexd on an NVIDIA GPU, beside llama.cpp, vLLM, SGLang and PyTorch.

    benches/gpu.sh build         where there is Rust: pack the binaries in target/gpu
    benches/gpu.sh build-peer    on the GPU machine: compile the llama.cpp that `build` has packed
    benches/gpu.sh               on the GPU machine, in a checkout that has target/gpu
    benches/gpu.sh parts         list the parts of a run, in their order
    benches/gpu.sh rehearse      anywhere: all of it at a tiny size on the emulator

The GPU machine needs Python 3.11, 40 GB of GPU memory and 30 GB in TMPDIR, but no Rust or network.
The profile needs a C++ compiler and CUPTI, and the last parts need compute-sanitizer. docs/gpu.md
describes the method.

A run writes gpu.txt, gpu.json and gpu.log. Its exit status is 1 if a part failed or found no time,
or if a peer that was asked for is absent. A missed target does not change it.
"""

import argparse
import math
import os
import signal
import sys
import tempfile
from pathlib import Path

from . import packing
from .parts import Part, Peers, all_parts, select
from .python_peers import ENGINES
from .results import PASSED, Results
from .runner import run_parts
from .session import Session
from .suite import ROOT


def parse_arguments() -> argparse.Namespace:
    def words(text: str) -> list[str]:
        return text.split(",")

    parser = argparse.ArgumentParser(
        "gpu.sh", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("mode", nargs="?", default="run", choices=["run", "build", "build-peer", "parts", "rehearse"])
    add("--out", type=Path, metavar="FOLDER", help="for the results (default: target/gpu-results)")
    add("--parts", type=words, default=[], metavar="NAME,...", help="whole names of parts, or any piece of one")
    add(
        "--skip", type=words, action="extend", default=[], metavar="NAME,...", help="parts to leave out, named likewise"
    )
    add("--without-pytorch", dest="skip", action="append_const", const="pytorch", help="leave out PyTorch's parts")
    add("--limit", type=float, default=math.inf, metavar="SECONDS", help="end the run after this long")
    add("--resume", action="store_true", help="keep the results in --out, and leave out the parts that passed")
    add("--llama-cpp", type=Path, metavar="FOLDER", help="holds llama-batched-bench and llama-server")
    add("--llama-cpp-source", type=Path, metavar="FOLDER", help="a checkout of llama.cpp for `build` to pack")
    for engine in ENGINES:
        add(f"--{engine.package}", metavar="PYTHON", help=f"the Python that has {engine.name} (default: this one)")
    return parser.parse_args()


def earlier_results(path: Path, build: str) -> Results:
    if not path.exists():
        sys.exit(f"there is no {path} to resume")
    results = Results.read(path)
    if results.build != build:
        sys.exit(f"{path} is of another build; run without --resume")
    return results


def describe_machine(session: Session) -> None:
    machine = session.execute(*session.launcher, session.reflexd, "doctor", limit_s=600)
    is_emulated = "Emulated" in machine
    if "auto takes cuda:0" not in machine or is_emulated == session.is_real:
        sys.exit(f"{machine}This needs a usable {'real GPU' if session.is_real else 'emulator'}.")
    session.results.machine = machine.splitlines()


def has_succeeded(part: Part, results: Results, args: argparse.Namespace) -> bool:
    """A peer may be absent, unless the command line names it."""
    if part.peer not in results.absent_peers:
        return results.parts[part.name] == PASSED
    word = part.name.partition(":")[0]
    has_flag = vars(args).get(word.replace(".", "_"))
    return not has_flag and word not in args.parts and part.name not in args.parts


def run(args: argparse.Namespace, peers: Peers, parts: list[Part], scratch: Path) -> bool:
    is_rehearsal = args.mode == "rehearse"
    archive = packing.ARCHIVE
    if is_rehearsal:
        archive = scratch / archive.name
        packing.pack_binaries(archive, "test", xz_options="-T0 -0")
    binaries = scratch / "binaries"
    packing.unpack(archive, binaries)
    build = packing.fingerprint(binaries)

    out = args.out or ROOT / "target" / ("gpu-rehearsal" if is_rehearsal else "gpu-results")
    out.mkdir(parents=True, exist_ok=True)
    results = earlier_results(out / "gpu.json", build) if args.resume else Results(is_rehearsal, build)
    with (out / "gpu.log").open("a" if args.resume else "w") as log:
        session = Session(binaries, scratch, results, log, args.limit)
        describe_machine(session)
        peers.look_for(results)
        run_parts(parts, session, out)
    print("\n" + (out / "gpu.txt").read_text(), end="")
    return all(has_succeeded(part, results, args) for part in parts)


def main() -> None:
    args = parse_arguments()
    peers = Peers(args.llama_cpp, {engine.package: vars(args)[engine.package] for engine in ENGINES})
    parts = select(all_parts(peers), args.parts, args.skip)
    if args.mode == "parts":
        print(*(part.name for part in parts), sep="\n")
    elif args.mode == "build":
        if args.llama_cpp_source:
            packing.pack_peer(args.llama_cpp_source)
        packing.pack_binaries(packing.ARCHIVE, "release")
    elif args.mode == "build-peer":
        packing.build_peer()
    else:
        # The user's own settings would change what is measured.
        for name in [name for name in os.environ if name.startswith(("REFLEXD_", "LLAMA_ARG_"))]:
            del os.environ[name]
        # This ends the servers and removes the model when the run is told to stop.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with tempfile.TemporaryDirectory(prefix="reflexd-gpu-") as scratch:
            sys.exit(0 if run(args, peers, parts, Path(scratch)) else 1)


if __name__ == "__main__":
    main()
