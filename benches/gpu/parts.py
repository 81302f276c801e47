"""The parts of a run in their order, the peers that they need, and how they are selected."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from subprocess import SubprocessError

from . import llama_cpp, memory_attention, small_card, speed
from .adapter import measure_adapter
from .checks import CHECKS
from .drafts import measure_drafts
from .profiles import profile
from .python_peers import ENGINES, measure_pytorch, versions
from .results import LLAMA_CPP, PYTORCH, Results
from .session import Session
from .suite import (
    FORMAT_MODELS,
    HEADLINE_MODELS,
    LIKE_W4A16,
    LLAMA_BF16,
    LLAMA_Q8_0,
    NO_TABLES,
    QWEN_DENSE,
    QWEN_DRAFTING,
    QWEN_ON_12_GB,
    Model,
)
from .tiers import measure_tiers


@dataclass(frozen=True)
class Part:
    name: str
    run: Callable[[Session], None]
    peer: str | None = None

    def is_called(self, word: str) -> bool:
        return word == self.name or word in self.name.split(":")


@dataclass(frozen=True)
class Peers:
    """Where the command line says that the peers are."""

    llama_cpp: Path | None = None
    # These are the Pythons of the engines, by their packages' names.
    pythons: dict[str, str | None] = field(default_factory=dict)

    def python(self, package: str) -> str:
        return self.pythons.get(package) or sys.executable

    def llama_cpp_version(self, results: Results) -> str:
        peer = llama_cpp.find(self.llama_cpp)
        if not results.emulated:
            peer.require_cuda()
        return peer.version()

    def measure_llama_cpp(self, session: Session, model: Model) -> None:
        llama_cpp.find(self.llama_cpp).measure(session, model)

    def measure_llama_cpp_drafts(self, session: Session, model: Model) -> None:
        peer = llama_cpp.find(self.llama_cpp)
        peer.measure(session, model)
        peer.measure_drafts(session, model)

    def measure_llama_cpp_capped(self, session: Session) -> None:
        small_card.measure_llama_cpp(session, llama_cpp.find(self.llama_cpp))

    def look_for(self, results: Results) -> None:
        """Records each peer's version, or why it is absent."""
        searches: dict[str, Callable[[], str]] = {LLAMA_CPP: partial(self.llama_cpp_version, results)}
        for engine in ENGINES:
            searches[engine.name] = partial(engine.version, self.python(engine.package))
        cure = "Run `pip install torch transformers`; the card's ceilings come from it too"
        searches[PYTORCH] = partial(versions, sys.executable, ["torch", "transformers"], cure)

        results.absent_peers.clear()
        for name, search in searches.items():
            try:
                results.peers[name] = search()
            except (LookupError, OSError, SubprocessError) as reason:
                results.absent_peers[name] = str(reason)


def with_and_without_drafts(session: Session, model: Model) -> None:
    speed.with_defaults(session, model)
    measure_drafts(session, model)


def draft_parts(peers: Peers) -> list[Part]:
    model = QWEN_DRAFTING
    return [
        Part(f"drafts:{model.name}", partial(with_and_without_drafts, model=model)),
        Part(f"drafts:llama.cpp:{model.name}", partial(peers.measure_llama_cpp_drafts, model=model), LLAMA_CPP),
    ]


def format_parts(peers: Peers) -> list[Part]:
    parts = []
    for model in [LIKE_W4A16, *FORMAT_MODELS]:
        ours = speed.in_w4a16 if model is LIKE_W4A16 else partial(speed.with_defaults, model=model)
        parts.append(Part(f"formats:{model.name}", ours))
        parts.append(Part(f"formats:llama.cpp:{model.name}", partial(peers.measure_llama_cpp, model=model), LLAMA_CPP))
    return parts


def all_parts(peers: Peers) -> list[Part]:
    """The table comes first. Parts on one model are neighbours, since only one is kept on disk."""
    parts = [Part("table:memory-attention", memory_attention.with_tables)]
    for model in HEADLINE_MODELS:
        parts.append(Part(f"table:{model.name}", partial(speed.with_defaults, model=model)))
        parts.append(Part(f"llama.cpp:{model.name}", partial(peers.measure_llama_cpp, model=model), LLAMA_CPP))
    parts.append(Part(f"capped:{QWEN_ON_12_GB.name}", small_card.measure_reflexd))
    parts.append(Part(f"capped:llama.cpp:{QWEN_ON_12_GB.name}", peers.measure_llama_cpp_capped, LLAMA_CPP))
    for model in reversed(HEADLINE_MODELS):
        parts.append(Part(f"profile:{model.name}", partial(profile, model=model)))
        parts.append(Part(f"plain:{model.name}", partial(speed.with_plain_kernels, model=model)))

    parts += draft_parts(peers)
    parts += format_parts(peers)
    parts.append(Part("tiers", measure_tiers))
    parts.append(Part("more:agents", speed.agents))
    for model in [LLAMA_BF16, LLAMA_Q8_0, QWEN_DENSE]:
        parts.append(Part(f"more:{model.name}", partial(speed.further, model=model)))
    parts.append(Part(f"more:{NO_TABLES}", memory_attention.without_tables))
    parts.append(Part("more:adapter", measure_adapter))
    parts.append(Part("more:quantizing", speed.quantizing))
    parts.append(Part("pytorch", measure_pytorch, PYTORCH))
    for engine in ENGINES:
        parts.append(Part(engine.package, partial(engine.measure, python=peers.python(engine.package)), engine.name))
    # These come last, since their time is the hardest to foresee.
    return parts + [Part(check.name, check.run) for check in CHECKS]


def select(parts: list[Part], wanted: list[str], unwanted: list[str]) -> list[Part]:
    for word in [*wanted, *unwanted]:
        if not any(part.is_called(word) for part in parts):
            sys.exit(f"no part is called {word!r}; `benches/gpu.sh parts` lists them")
    if wanted:
        parts = [part for part in parts if any(map(part.is_called, wanted))]
    return [part for part in parts if not any(map(part.is_called, unwanted))]
