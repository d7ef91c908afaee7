"""The transformers Trainer, and accelerate."""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from probes import (
    BATCH_SIZE,
    EPOCH_COUNT,
    compute_digest,
    compute_loss,
    count_calls,
    create_model,
    create_training,
    observe_training,
    save_pickle,
)
from torch.utils.data import DataLoader, default_collate
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments
from user_code_cases import DelegatingDataset, ShuffledStream

# accelerate imports DeepSpeed if it is installed, which takes seconds.
sys.modules["deepspeed"] = None


class Regressor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = create_model()

    def forward(self, inputs, labels):
        return {"loss": compute_loss(self.network, (inputs, labels))}


@count_calls
class CountingCallback(TrainerCallback):
    def on_step_end(self, args, state, control, **keywords):
        print(state.global_step, control, sorted(keywords))

    def on_log(self, args, state, control, logs, **keywords):
        print({name: value for name, value in logs.items() if not name.endswith(("runtime", "per_second"))})


def collate_samples(samples):
    inputs, labels = default_collate(samples)
    return {"inputs": inputs, "labels": labels}


def create_trainer(dataset, **options):
    defaults = {"save_strategy": "no", "logging_steps": 2, "num_train_epochs": EPOCH_COUNT}
    arguments = TrainingArguments(
        "output",
        per_device_train_batch_size=BATCH_SIZE,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
        remove_unused_columns=False,
        **defaults | options,
    )
    trainer = Trainer(
        Regressor(),
        arguments,
        data_collator=collate_samples,
        train_dataset=dataset,
        eval_dataset=DelegatingDataset(4),
        callbacks=[CountingCallback()],
    )
    trainer.remove_callback(PrinterCallback)  # It prints durations.
    return trainer


def observe_trainer(trainer):
    handler = trainer.callback_handler
    objects = {"trainer": trainer, "handler": handler, "state": trainer.state, "arguments": trainer.args}
    return observe_training(trainer.model, trainer.optimizer, **objects) | {
        "callback_types": [type(callback).__name__ for callback in handler.callbacks]
    }


def case_pickled_trainer(step_count):
    """This case must be first: after any training, accelerate's shared state makes a Trainer unpicklable."""
    trainer = create_trainer(DelegatingDataset(step_count), lr_scheduler_type="constant")
    save_pickle("trainer", trainer, is_deterministic=False)
    trainer.train()
    save_pickle("callbacks_after_training", trainer.callback_handler.callbacks)
    save_pickle("arguments", trainer.args)
    return observe_trainer(trainer)


def case_callback_index(step_count):
    trainer = create_trainer(DelegatingDataset(step_count))
    trainer.train()
    return observe_trainer(trainer)


def case_evaluation_accumulation_and_checkpoints(step_count):
    options = {"gradient_accumulation_steps": 2, "eval_strategy": "epoch", "save_strategy": "epoch"}
    trainer = create_trainer(DelegatingDataset(2 * step_count), **options)
    trainer.train()
    # trainer_state.json contains durations.
    paths = [path for path in Path("output").glob("checkpoint-*/*") if path.name != "trainer_state.json"]
    return observe_trainer(trainer) | {
        "files": {str(path): compute_digest(path.read_bytes()) for path in paths}
    }


def case_stream(step_count):
    trainer = create_trainer(ShuffledStream(step_count), max_steps=step_count)
    trainer.train()
    return observe_trainer(trainer)


def train_with_accelerate(step_count, loader, accumulation_count):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulation_count)
    model, optimizer, _ = create_training(step_count)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    for epoch in range(EPOCH_COUNT):
        for batch in loader:
            with accelerator.accumulate(model):
                loss = compute_loss(model, batch)
                accelerator.backward(loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        print(epoch, loss.item())
    directory = Path(accelerator.save_state(f"state_{step_count}"))
    return observe_training(model, optimizer, accelerator=accelerator, loader=loader) | {
        "files": {path.name: compute_digest(path.read_bytes()) for path in directory.iterdir()}
    }


def case_accelerate_accumulation(step_count):
    loader = DataLoader(DelegatingDataset(2 * step_count), batch_size=BATCH_SIZE, shuffle=True)
    return train_with_accelerate(step_count, loader, accumulation_count=2)


def case_accelerate_stream(step_count):
    loader = DataLoader(ShuffledStream(step_count), batch_size=BATCH_SIZE)
    return train_with_accelerate(step_count, loader, accumulation_count=1)
