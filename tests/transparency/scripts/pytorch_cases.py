"""Hand-written PyTorch loops: results, framework objects and their lifetimes."""

import copy
import gc
import inspect
import os
import pickle
import random
import subprocess
import traceback
import venv
import weakref
from pathlib import Path

import numpy as np
import torch
from probes import (
    BATCH_SIZE,
    EPOCH_COUNT,
    call_counts,
    compute_digest,
    compute_loss,
    create_loader,
    create_model,
    create_tensors,
    create_training,
    describe_attributes,
    describe_value,
    observe_training,
    save_pickle,
    train_model,
)
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader


class AugmentedDataset(TensorDataset):
    def __getitem__(self, index):
        inputs, targets = super().__getitem__(index)
        return inputs + random.random() + np.random.rand() + torch.rand(()), targets


def case_training_with_validation_and_checkpoints(step_count):
    model, optimizer, _ = create_training(step_count)
    loader = DataLoader(AugmentedDataset(*create_tensors(step_count)), batch_size=BATCH_SIZE, shuffle=True)
    validation_loader = create_loader(4)
    for epoch in range(EPOCH_COUNT):
        iterator = iter(loader)
        for batch in iterator:
            optimizer.zero_grad()
            loss = compute_loss(model, batch)
            loss.backward()
            optimizer.step()
            attributes = describe_attributes(iterator=iterator, loss=loss, inputs=batch[0])
        with torch.no_grad():
            print(epoch, [compute_loss(model, batch).item() for batch in validation_loader])
        save_pickle("state", {"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    save_pickle("objects", [model, optimizer, loader])
    return observe_training(model, optimizer, loader=loader, dataset=loader.dataset) | {
        "attributes_in_loop": attributes,
        "iterator_type": describe_value(iterator),
        "iterator_length": len(iterator),
        "native_thread_count": len(os.listdir("/proc/self/task")),
    }


def case_workers(step_count):
    model, optimizer, _ = create_training(step_count)
    dataset = AugmentedDataset(*create_tensors(step_count))
    loader = DataLoader(dataset, batch_size=BATCH_SIZE, shuffle=True, num_workers=2)
    train_model(model, optimizer, loader)
    return observe_training(model, optimizer, loader=loader)


def case_persistent_workers_exit_with_their_loader(step_count):
    model, optimizer, _ = create_training(step_count)
    loader = create_loader(step_count, shuffle=True, num_workers=1, persistent_workers=True)
    train_model(model, optimizer, loader)
    workers = list(loader._iterator._workers)
    del loader
    return observe_training(model, optimizer) | {"is_alive": [worker.is_alive() for worker in workers]}


def case_stateful_loader(step_count):
    model, optimizer, _ = create_training(step_count)
    loader = StatefulDataLoader(
        TensorDataset(*create_tensors(step_count)), batch_size=BATCH_SIZE, shuffle=True
    )
    train_model(model, optimizer, loader)
    save_pickle("loader_state", loader.state_dict())
    return observe_training(model, optimizer, loader=loader)


def case_mixed_precision(step_count):
    model, optimizer, loader = create_training(step_count)
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0, growth_interval=3)
    for _ in range(EPOCH_COUNT):
        for batch in loader:
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype=torch.bfloat16):
                loss = compute_loss(model, batch)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
    save_pickle("scaler", scaler)
    return observe_training(model, optimizer, scaler=scaler) | {"scaler_state": scaler.state_dict()}


def case_learning_rate_schedulers(step_count):
    model, optimizer, loader = create_training(step_count)
    batch_scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
    epoch_scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    epoch_scheduler.step()  # Warns, since it precedes the first optimizer step.
    for _ in range(EPOCH_COUNT):
        for batch in loader:
            optimizer.zero_grad()
            compute_loss(model, batch).backward()
            optimizer.step()
            batch_scheduler.step()
        epoch_scheduler.step()
    save_pickle("scheduler_states", [batch_scheduler.state_dict(), epoch_scheduler.state_dict()])
    return observe_training(model, optimizer, scheduler=batch_scheduler)


def case_activation_checkpointing(step_count):
    model, optimizer, loader = create_training(step_count)

    def compute_divided_loss(inputs, targets):
        call_counts["forward"] += 1
        return compute_loss(model, (inputs, targets)) / torch.tensor(2.0)

    for epoch in range(EPOCH_COUNT):
        for inputs, targets in loader:
            optimizer.zero_grad()
            # The reentrant variant calls torch.autograd.backward inside the backward pass.
            checkpoint(
                compute_divided_loss, inputs.requires_grad_(), targets, use_reentrant=epoch == 0
            ).backward()
            optimizer.step()
    return observe_training(model, optimizer)


def case_lbfgs(step_count):
    model, _, loader = create_training(step_count)
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=3)
    for _ in range(EPOCH_COUNT):
        for batch in loader:

            def evaluate_closure(batch=batch):
                call_counts["closure"] += 1
                optimizer.zero_grad()
                loss = compute_loss(model, batch)
                loss.backward()
                return loss

            print(optimizer.step(evaluate_closure).item())
    return observe_training(model, optimizer)


def case_deepcopy(step_count):
    model, optimizer, loader = copy.deepcopy(create_training(step_count))
    train_model(model, optimizer, loader)
    model_copy, optimizer_copy, loader_copy = copy.deepcopy((model, optimizer, loader))
    save_pickle("copies", [model_copy, optimizer_copy, loader_copy])
    return observe_training(model_copy, optimizer_copy, loader=loader_copy)


def case_optimizer_hooks(step_count):
    model, optimizer, loader = create_training(step_count)
    optimizer.register_step_pre_hook(lambda _, arguments, keywords: print("pre", len(arguments), keywords))
    optimizer.register_step_post_hook(lambda _, arguments, keywords: print("post", len(arguments), keywords))
    model[0].weight.register_hook(lambda gradient: print("gradient", compute_digest(gradient)))
    train_model(model, optimizer, loader)
    return observe_training(model, optimizer)


def case_module_hook_tables_and_handle_ids(step_count):
    train_model(*create_training(step_count))
    tables = vars(torch.nn.modules.module)
    return {name: describe_value(tables[name]) for name in tables if name.startswith("_global_")} | {
        "next_handle_id": torch.utils.hooks.RemovableHandle.next_id
    }


def case_function_metadata(step_count):
    train_model(*create_training(step_count))
    functions = (
        *(torch.save, torch.autograd.backward, torch.Tensor.backward, torch.amp.GradScaler.scale),
        *(DataLoader.__iter__, torch.optim.SGD.step, torch.optim.Optimizer.__init__),
    )
    return {
        describe_value(function): {
            "signature": str(inspect.signature(function)),
            "docstring": compute_digest(function.__doc__),
            "is_pickled_by_reference": pickle.loads(pickle.dumps(function)) is function,
        }
        for function in functions
    }


def case_warning_locations(step_count):
    model, optimizer, loader = create_training(step_count)
    train_model(model, optimizer, loader)
    # These two warn, with a location that depends on the depth of the stack.
    compute_loss(model, create_tensors(2)).backward(create_graph=True)
    DataLoader(range(4), num_workers=os.cpu_count() + 1)
    return {}


def case_object_lifetimes(step_count):
    """Reference counting alone frees each object as soon as the script deletes it."""
    gc.disable()
    try:
        model, optimizer, loader = create_training(step_count)
        retained = []
        for epoch in range(EPOCH_COUNT):
            # A snapshot of this frame's locals would retain `buffer`.
            buffer = torch.zeros(4)
            for batch in loader:
                loss = compute_loss(model, batch)
                loss.backward()
                optimizer.step()
                references = {"loss": weakref.ref(loss), "inputs": weakref.ref(batch[0])}
                del loss, batch
                retained += [
                    (epoch, name) for name, reference in references.items() if reference() is not None
                ]
            reference = weakref.ref(buffer)
            del buffer
            retained += [(epoch, "buffer")] * (reference() is not None)
        references = {
            "model": weakref.ref(model),
            "parameter": weakref.ref(model[0].weight),
            "optimizer": weakref.ref(optimizer),
            "loader": weakref.ref(loader),
            "dataset": weakref.ref(loader.dataset),
        }
        del model, optimizer, loader
        retained += [name for name, reference in references.items() if reference() is not None]
    finally:
        gc.enable()
    return {"retained": retained}


def collect_errors(step_count):
    """Train, and return the exceptions that pass through the instrumented functions."""
    model, optimizer, loader = create_training(step_count)
    train_model(model, optimizer, loader)
    operations = {
        "loader": lambda: next(iter(DataLoader([object()]))),
        "backward": lambda: torch.ones(()).backward(),
        "backward_arguments": lambda: torch.autograd.backward(),
        "optimizer": lambda: optimizer.step(lambda: 1 / 0),
        "save": lambda: torch.save({}, "missing/model.pt"),
        "save_arguments": lambda: torch.save({}),
    }
    errors = {}
    for name, operation in operations.items():
        try:
            operation()
        except Exception as error:
            errors[name] = error
    assert errors.keys() == operations.keys()
    return errors


def case_exception_messages(step_count):
    errors = collect_errors(step_count)
    return {name: [repr(error), repr(error.__context__)] for name, error in errors.items()}


def case_traceback_frames(step_count):
    return {
        name: [
            f"{Path(frame.filename).name}:{frame.name}" for frame in traceback.extract_tb(error.__traceback__)
        ]
        for name, error in collect_errors(step_count).items()
    }


def case_subprocess_without_sysmon(step_count):
    venv.create("helper_environment", symlinks=True)
    Path("helper").mkdir()
    Path("helper/torch.py").touch()  # The helper's own PyTorch, which only has to be importable.
    python = Path("helper_environment/bin/python").absolute()
    model = create_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = create_loader(step_count)
    outputs = []
    for _ in range(EPOCH_COUNT):
        for batch in loader:
            compute_loss(model, batch).backward()
            optimizer.step()
        for source in ("print(0.5)", "import torch; print(0.5)"):
            command = [python, "-c", source]
            outputs.append(
                subprocess.check_output(command, cwd="helper", stderr=subprocess.STDOUT, text=True)
            )
    return observe_training(model, optimizer) | {"outputs": outputs}
