"""Property test: the summary of a generated PyTorch script equals the generator's ground truth.

GENERATED_LOOPS_SEED_COUNT=200 runs seeds 0 to 199. `-k "seed_7-"` selects one seed.
"""

import os
import re
import sys
from collections import Counter

import pytest

from tests.generated_loops.comparison import list_differences
from tests.generated_loops.ground_truth import pair_events_with_losses
from tests.generated_loops.ingredients import CHOICES
from tests.generated_loops.program import LAYOUTS, generate_program, write_program

DEFAULT_SEED_COUNT = len(LAYOUTS)
SEED_COUNT = int(os.environ.get("GENERATED_LOOPS_SEED_COUNT", DEFAULT_SEED_COUNT))
# A failure prints the differences of every training, but only this many sources.
MAX_PRINTED_SOURCE_COUNT = 3
# The daemon also prints findings. They are checked in the summary, which gives their kind.
FINDING_LINE = re.compile(r"sysmon: .*: (info|warning|critical): ")


def format_seed_id(seed):
    return f"seed_{seed}-{LAYOUTS[seed % len(LAYOUTS)][0]}"


@pytest.mark.parametrize("seed", range(SEED_COUNT), ids=format_seed_id)
def test_summary_equals_ground_truth(sandbox, seed):
    program = generate_program(seed)
    write_program(program, sandbox.directory)
    # A summary merges phases by name, so counting saves takes a snapshot at each phase_start.
    # Odd seeds keep the default triggers.
    counts_saves = seed % 2 == 0
    options = ["--on", "default,phase_start"] if counts_saves else []
    result = sandbox.run_sysmon("run", *options, "--", sys.executable, "main.py", status=None)
    if result.returncode != 0:
        fail_program(program, [f"exit status {result.returncode}:\n{result.stderr}"], {})
    runs = sandbox.summarize_runs()
    saves = Counter(
        record["run_id"] for record in sandbox.read_records(trigger="phase_start", phase="checkpoint")
    )

    errors = [
        f"stderr: {line}"
        for line in result.stderr.splitlines()
        if "sysmon: " in line and not FINDING_LINE.search(line)
    ]
    if len(runs) != len(program.trainings):
        errors.append(f"{len(runs)} runs, expected {len(program.trainings)}")
    candidates = []
    for training_index, training in enumerate(program.trainings):
        events = pair_events_with_losses(training, result.stdout)
        for run_index, run in enumerate(runs):
            if program.is_concurrent or run_index == training_index or len(runs) != len(program.trainings):
                save_count = saves[run["run_id"]] if counts_saves else None
                differences = list_differences(training.ingredients, events, run, save_count)
                candidates.append((differences, training_index, run_index))
    differences_by_index = match_runs(candidates, len(program.trainings))
    if errors or differences_by_index:
        fail_program(program, errors, differences_by_index)


def match_runs(candidates, training_count):
    """Pair trainings with runs, fewest differences first. Return the differences by training index.

    Threads start in no fixed order, and a missing run shifts the indexes of all later runs.
    """
    differences_by_index, matched_run_indexes = {}, set()
    for differences, training_index, run_index in sorted(candidates, key=lambda entry: len(entry[0])):
        if training_index not in differences_by_index and run_index not in matched_run_indexes:
            differences_by_index[training_index] = differences
            matched_run_indexes.add(run_index)
    pairs = ((index, differences_by_index.get(index, ["no run"])) for index in range(training_count))
    return {index: differences for index, differences in pairs if differences}


def fail_program(program, errors, differences_by_index):
    lines = [f"Seed {program.seed}, layout {program.layout}", *errors]
    lines.append(f"To write the program: python -m tests.generated_loops.program {program.seed} DIRECTORY")
    for index, differences in differences_by_index.items():
        training = program.trainings[index]
        lines += ["", f"{training.name}: {training.ingredients}", *(f"  {text}" for text in differences)]
    for index in list(differences_by_index)[:MAX_PRINTED_SOURCE_COUNT] or [0]:
        training = program.trainings[index]
        lines += ["", f"# Source of {training.name}: {training.ingredients}", training.source]
    pytest.fail("\n".join(lines), pytrace=False)


def test_default_seeds_cover_every_choice():
    programs = [generate_program(seed) for seed in range(DEFAULT_SEED_COUNT)]
    drawn = [training.ingredients for program in programs for training in program.trainings]
    for name, choices in CHOICES.items():
        assert {getattr(ingredients, name) for ingredients in drawn} >= set(choices), name
    assert any(ingredients.has_ambiguous_loss for ingredients in drawn)
    assert any(ingredients.resumes_in_mid_epoch for ingredients in drawn)
