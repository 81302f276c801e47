"""Generate tasks of one kind, and check them: change one setting in a JSON file, and keep the rest."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

Value = int | str

FILES = ["config.json", "settings.json", "app.json", "server.json", "options.json", "service.json"]

CHOICES: dict[str, list[Value]] = {
    "port": list(range(3000, 9000)),
    "timeout": list(range(5, 120)),
    "retries": list(range(1, 10)),
    "workers": list(range(1, 33)),
    "batch_size": list(range(8, 257, 8)),
    "max_connections": list(range(10, 500, 10)),
    "log_level": ["debug", "info", "warning", "error"],
    "region": ["north", "south", "east", "west"],
    "theme": ["light", "dark", "sepia", "solarized"],
    "user": ["alice", "bob", "carol", "dave", "erin"],
    "database": ["orders", "billing", "staging", "archive"],
    "format": ["csv", "xml", "yaml", "text"],
}

PROMPTS = [
    "In {file}, change {key} from {old} to {new}.",
    "Edit {file} to change {key} from {old} to {new}.",
    "The {key} in {file} is {old}. Make it {new}.",
    "Update {file} so that {key} is {new} instead of {old}.",
]


@dataclass(frozen=True)
class Task:
    prompt: str
    file: str
    settings: dict[str, Value]
    key: str
    new: Value

    def set_up(self, project: Path) -> None:
        project.mkdir()
        (project / self.file).write_text(json.dumps(self.settings, indent=2) + "\n")

    def is_done(self, project: Path) -> bool:
        """The file's layout is free, but no other file may appear."""
        if [path.name for path in project.iterdir()] != [self.file]:
            return False
        try:
            found = json.loads((project / self.file).read_text())
        except ValueError:
            return False
        return bool(found == self.settings | {self.key: self.new})


def generate(seed: int, count: int) -> list[Task]:
    """No two tasks ask for the same change to the same file, even in other words."""
    rng = random.Random(seed)
    tasks: dict[tuple[str, str, Value, Value], Task] = {}
    while len(tasks) < count:
        task = draw(rng)
        change = (task.file, task.key, task.settings[task.key], task.new)
        tasks.setdefault(change, task)
    return list(tasks.values())


def draw(rng: random.Random) -> Task:
    keys = rng.sample(list(CHOICES), 3)
    settings = {key: rng.choice(CHOICES[key]) for key in keys}
    key = rng.choice(keys)
    old = settings[key]
    new = rng.choice([value for value in CHOICES[key] if value != old])
    file = rng.choice(FILES)
    prompt = rng.choice(PROMPTS).format(file=file, key=key, old=old, new=new)
    return Task(prompt, file, settings, key, new)
