"""The parts of `examples/train_adapter` that decide its figures and need neither PyTorch nor a harness."""

import json
import sys

import pytest
from config_tasks import Task, generate
from harness import MAX_STEPS, run_to_the_end
from success_rates import describe_change, mcnemar_p, wilson_interval

TASK = Task("In app.json, change port from 80 to 81.", "app.json", {"port": 80, "user": "bob"}, "port", 81)


def test_a_seed_fixes_the_tasks_whatever_their_number():
    assert generate(1, 20) == generate(1, 50)[:20]
    assert generate(1, 20) != generate(2, 20)


def test_no_change_is_asked_for_twice():
    changes = {(task.file, task.key, task.settings[task.key], task.new) for task in generate(1, 2000)}
    assert len(changes) == 2000


def test_a_task_is_done_only_after_its_change(tmp_path):
    for number, task in enumerate(generate(1, 100)):
        project = tmp_path / str(number)
        task.set_up(project)
        assert not task.is_done(project)
        (project / task.file).write_text(json.dumps(task.settings | {task.key: task.new}))
        assert task.is_done(project)


@pytest.mark.parametrize(
    "files",
    [
        {"app.json": '{"port": 81}'},
        {"app.json": '{"port": "81", "user": "bob"}'},
        {"app.json": '{"port": 81, "user": "eve"}'},
        {"app.json": '{"port": 81, "user": "bob", "debug": true}'},
        {"app.json": "port: 81"},
        {"app.json": '{"port": 81, "user": "bob"}', "notes.txt": ""},
        {},
    ],
)
def test_a_wrong_outcome_fails(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert not TASK.is_done(tmp_path)


def printing(*stop_reasons):
    """A command that prints Pi's events for replies that ended in these ways."""
    messages = [{"stopReason": reason, "errorMessage": "Connection error."} for reason in stop_reasons]
    lines = [json.dumps({"type": "turn_end", "message": message}) + "\n" for message in messages]
    return [sys.executable, "-c", f"print({''.join(lines)!r}, end='')"]


def test_a_run_must_end_within_its_limits():
    calls = ["toolUse"] * (MAX_STEPS - 1)
    assert run_to_the_end(printing(*calls, "stop"))
    assert not run_to_the_end(printing(*calls, "toolUse", "stop"))
    assert not run_to_the_end(printing("length"))


def test_a_fault_does_not_count_as_the_models_failure():
    with pytest.raises(SystemExit, match="Connection error"):
        run_to_the_end(printing("toolUse", "error"))
    with pytest.raises(SystemExit, match="no answer"):
        run_to_the_end(printing())


def test_the_statistics_match_scipys():
    assert wilson_interval(12, 40) == pytest.approx((0.18075, 0.45430), abs=1e-5)
    assert wilson_interval(0, 10) == pytest.approx((0, 0.27753), abs=1e-5)
    assert mcnemar_p(10, 2) == pytest.approx(0.038574, abs=1e-6)
    assert mcnemar_p(3, 3) == 1
    assert mcnemar_p(0, 0) == 1


def test_only_tasks_whose_outcome_changed_are_counted():
    base = [False, False, True, True, False]
    adapter = [True, True, False, True, False]
    assert describe_change(base, adapter).startswith("2 gained and 1 lost")
