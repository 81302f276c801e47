"""Train an adapter on a harness's own successful runs, serve it, and measure it on held-out tasks.

    python examples/train_adapter/main.py OUTPUT

docs/training.md says what to install, and gives the figures.
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import config_tasks
from config_tasks import Task
from harness import Pi, Sampling, find_pi, locate
from reflexd_server import Server, serve
from success_rates import describe, describe_change

try:
    import lora
except ModuleNotFoundError as error:
    sys.exit(f"{error}: run `pip install -r {Path(__file__).with_name('requirements.txt')}`")

MODEL = "ibm-granite/granite-4.0-350m"
ADAPTER = "change-setting"
ROLLOUT_TEMPERATURE = 0.8
# The server decodes concurrent runs in one batch, which is faster even on one core.
CONCURRENT_RUNS = 8


def main() -> None:
    options = parse_options()
    binary = locate(options.reflexd, "install reflexd, or give --reflexd")
    pi = find_pi()
    output: Path = options.output
    try:
        output.mkdir(parents=True)
    except OSError as error:
        sys.exit(f"cannot create the new folder {output}: {error.strerror}")
    sft = output / "sft.jsonl"
    adapter = output / "adapter"

    tasks = config_tasks.generate(options.seed, options.held_out + options.tasks)
    held_out = tasks[: options.held_out]
    training = tasks[options.held_out :]
    minutes: dict[str, float] = {}

    with serve(binary, MODEL, output, options.threads) as server:
        with stage("rollouts", minutes):
            rollouts = run_tasks(server, pi, "train", training * options.rollouts, "local", ROLLOUT_TEMPERATURE)
        if not any(rollouts):
            sys.exit("no rollout succeeded, so there is nothing to train on: raise --tasks or --rollouts")

        with stage("export and training", minutes):
            server.export(sft, "--format", "sft", "--task", "train", "--min-reward", "1")
            lora.train(MODEL, sft, adapter, options.dtype, options.threads, options.seed)
            server.load_adapter(ADAPTER, adapter)

        with stage("held-out tasks with the base", minutes):
            before = run_tasks(server, pi, "held-out-base", held_out, "local", temperature=0)

        with stage("held-out tasks with the adapter", minutes):
            after = run_tasks(server, pi, "held-out-adapter", held_out, ADAPTER, temperature=0)

        with stage("comparison with PEFT", minutes):
            agreement = compare_first_run(server, "held-out-adapter", adapter, output / "rl.jsonl")

    print(f"\nRollouts: {sum(rollouts)} of {len(rollouts)} succeeded, with {len(sft.read_bytes().splitlines())} steps")
    print(f"Base:     {describe(before)}")
    print(f"Adapter:  {describe(after)}")
    print(f"Change:   {describe_change(before, after)}")
    print(
        f"PEFT:     {agreement.tokens} served log-probabilities are within {agreement.with_adapter:.4f}"
        f" ({agreement.without_adapter:.4f} with its adapter turned off)"
    )
    for name, spent in minutes.items():
        print(f"{spent:5.1f} min {name}")


def run_tasks(server: Server, pi: Pi, name: str, tasks: list[Task], model: str, temperature: float) -> list[bool]:
    """Makes a scored run of each task. `name` is their task in reflexd, by which an export selects them."""

    def run_task(number: int, task: Task) -> bool:
        run = f"{name}-{number}"
        success = pi.attempt(task, server.base_url(name, run), Sampling(model, temperature, seed=number))
        server.reward(run, float(success))
        return success

    with ThreadPoolExecutor(CONCURRENT_RUNS) as pool:
        return list(pool.map(run_task, range(len(tasks)), tasks))


def compare_first_run(server: Server, name: str, adapter: Path, rl: Path) -> lora.Agreement:
    server.export(rl, "--format", "rl", "--task", name)
    runs = {line["run"]: line["segments"] for line in map(json.loads, rl.read_text().splitlines())}
    # The server answers an unknown `model` with the base, so only the record shows that the adapter was measured.
    for run, segments in runs.items():
        if any(segment["weights"]["adapter"] is None for segment in segments):
            sys.exit(f"the base answered in the run {run}, and not the adapter")
    return lora.compare_with_peft(MODEL, adapter, runs[f"{name}-0"][0])


@contextmanager
def stage(name: str, minutes: dict[str, float]) -> Iterator[None]:
    print(f"Starting the {name}", file=sys.stderr)
    start = time.monotonic()
    yield
    minutes[name] = (time.monotonic() - start) / 60


def positive(text: str) -> int:
    number = int(text)
    if number < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {number}")
    return number


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("output", type=Path, help="a new folder for the runs, the exports and the adapter")
    parser.add_argument("--reflexd", default="reflexd", help="the server's program")
    parser.add_argument("--seed", type=positive, default=1, help="the seed of the tasks and of training")
    parser.add_argument("--tasks", type=positive, default=48, help="the number of training tasks")
    parser.add_argument("--rollouts", type=positive, default=2, help="the sampled runs of each training task")
    parser.add_argument("--held-out", type=positive, default=200, help="the number of held-out tasks")
    parser.add_argument("--threads", type=positive, default=1, help="the threads of the server and of PyTorch")
    parser.add_argument(
        "--dtype",
        choices=["bfloat16", "float32"],
        default="bfloat16",
        help="the precision of training; take float32 on a CPU without bfloat16 instructions",
    )
    return parser.parse_args()


if __name__ == "__main__":
    main()
