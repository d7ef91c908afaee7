"""Generates a program: the source files of one process, which runs one or more trainings.

`python -m tests.generated_loops.program SEED DIRECTORY` writes it. Its entry point is main.py.
"""

import random
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.generated_loops.ingredients import (
    CHOICES,
    RESUMED_BATCH_COUNT,
    RESUMED_EPOCH,
    Ingredients,
    draw_ingredients,
)
from tests.generated_loops.source import ScriptRenderer

# Consecutive seeds cycle through these layouts. Each has the number of trainings in its process.
LAYOUTS = (
    ("imported", 30),  # Each training runs at module level, when main.py imports it.
    ("functions", 30),  # main.py calls each module's main().
    ("concatenated", 12),  # One file, so each training sees the global variables of the previous one.
    ("worker_thread", 20),
    ("concurrent_threads", 24),
    ("sweep", 24),  # Consecutive trainings run the same function.
    ("concurrent_sweep", 24),
    ("single_module", 1),
    ("single_function", 1),
)
SWEEP_TRIAL_COUNT = 3
THREAD_COUNT = 3


@dataclass
class Training:
    name: str
    ingredients: Ingredients
    module_name: str
    source: str


@dataclass
class Program:
    seed: int
    layout: str
    trainings: list[Training]
    files: dict[str, str]

    @property
    def is_concurrent(self):
        return self.layout.startswith("concurrent")


def generate_program(seed):
    generator = random.Random(seed)
    layout, training_count = LAYOUTS[seed % len(LAYOUTS)]
    is_module_level = layout in ("imported", "concatenated", "single_module")
    uses_threads = layout == "worker_thread" or layout.startswith("concurrent")
    trainings = []
    for index in range(training_count):
        name = f"training.{index}"
        if layout.endswith("sweep") and index % SWEEP_TRIAL_COUNT:
            previous = trainings[-1]
            trainings.append(Training(name, previous.ingredients, previous.module_name, previous.source))
            continue
        ingredients = draw_ingredients(generator, allows_fork=not uses_threads)
        source = ScriptRenderer(ingredients).render_script(name if is_module_level else None)
        trainings.append(Training(name, ingredients, f"training_{index}", source))
    seeding = f"import torch\n\ntorch.manual_seed({seed})\n"
    if layout in ("concatenated", "single_module"):
        files = {"main.py": "\n\n".join([seeding, *(training.source for training in trainings)])}
    elif layout == "single_function":
        call = f'\n\nif __name__ == "__main__":\n    main("{trainings[0].name}")\n'
        files = {"main.py": seeding + trainings[0].source + call}
    else:
        files = {f"{training.module_name}.py": training.source for training in trainings}
        files["main.py"] = seeding + _render_driver(layout, trainings)
    return Program(seed, layout, trainings, files)


def _render_driver(layout, trainings):
    lines = [f"import {name}" for name in dict.fromkeys(training.module_name for training in trainings)]
    if layout == "imported":
        return "\n".join(lines) + "\n"
    jobs = [f'    ({training.module_name}.main, "{training.name}"),' for training in trainings]
    lines += ["", "JOBS = [", *jobs, "]"]
    if layout in ("functions", "sweep"):
        lines += ["for function, name in JOBS:", "    function(name)"]
    else:
        lines.insert(0, "from concurrent.futures import ThreadPoolExecutor")
        lines += [
            f"with ThreadPoolExecutor({1 if layout == 'worker_thread' else THREAD_COUNT}) as executor:",
            "    for future in [executor.submit(function, name) for function, name in JOBS]:",
            "        future.result()",
        ]
    return "\n".join(lines) + "\n"


def write_program(program, directory):
    for name, source in program.files.items():
        (directory / name).write_text(source)
    if any(training.ingredients.epoch_loop == "resumed" for training in program.trainings):
        _write_resume_checkpoints(directory)


def _write_resume_checkpoints(directory):
    # Imported here, so that collecting the tests doesn't import torch.
    import torch
    from torchdata.stateful_dataloader import StatefulDataLoader

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    torch.save({"weights": model.state_dict(), "next_epoch": RESUMED_EPOCH}, directory / "resume.pt")
    for batch_size in CHOICES["batch_size"]:
        loader = StatefulDataLoader(range(batch_size * (RESUMED_BATCH_COUNT + 1)), batch_size=batch_size)
        iterator = iter(loader)
        for _ in range(RESUMED_BATCH_COUNT):
            next(iterator)
        torch.save(loader.state_dict(), directory / f"resume_{batch_size}.pt")


if __name__ == "__main__":
    output_directory = Path(sys.argv[2])
    output_directory.mkdir(parents=True, exist_ok=True)
    write_program(generate_program(int(sys.argv[1])), output_directory)
