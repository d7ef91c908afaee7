"""Lightning's Trainer and Fabric."""

import gc
import weakref
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from probes import (
    BATCH_SIZE,
    EPOCH_COUNT,
    compute_digest,
    compute_loss,
    count_calls,
    create_loader,
    create_model,
    create_training,
    describe_attributes,
    observe_training,
    save_pickle,
)
from torch.utils.data import DataLoader
from user_code_cases import CountingTensor, CustomBatch, DelegatingDataset, ShuffledStream


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = create_model()

    def training_step(self, batch):
        loss = compute_loss(self.network, batch)
        self.log("train_loss", loss, on_step=True, on_epoch=True, batch_size=BATCH_SIZE)
        return loss

    def validation_step(self, batch):
        self.log("validation_loss", compute_loss(self.network, batch), batch_size=BATCH_SIZE)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


@count_calls
class CountingCallback(lightning.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_index):
        print(outputs, [type(callback).__name__ for callback in trainer.callbacks])

    def on_validation_end(self, trainer, module):
        print(trainer.callback_metrics)

    def state_dict(self):
        return {}


def fit_model(loader, validation_loader=None, **options):
    defaults = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(max_epochs=EPOCH_COUNT, accelerator="cpu", **defaults | options)
    trainer.fit(Regressor(), loader, validation_loader)
    return trainer


def observe_trainer(trainer):
    objects = {"trainer": trainer, "strategy": trainer.strategy, "fit_loop": trainer.fit_loop}
    return observe_training(trainer.lightning_module, trainer.optimizers[0], **objects) | {
        "callback_types": [type(callback).__name__ for callback in trainer.callbacks],
        "metrics": compute_digest(trainer.callback_metrics),
    }


def case_callback_index(step_count):
    checkpoint = ModelCheckpoint("checkpoints")
    options = {"enable_checkpointing": True, "enable_model_summary": False}
    trainer = fit_model(create_loader(step_count), callbacks=[checkpoint], **options)
    path = Path(trainer.callbacks[0].best_model_path)
    return observe_trainer(trainer) | {"checkpoint": [path.name, compute_digest(path.read_bytes())]}


def case_pickled_trainer(step_count):
    trainer = fit_model(create_loader(step_count))
    save_pickle("trainer", trainer, is_deterministic=False)
    return observe_trainer(trainer)


def case_validation_and_accumulation(step_count):
    callbacks = [CountingCallback()]
    loader = DataLoader(DelegatingDataset(2 * step_count), batch_size=BATCH_SIZE, shuffle=True)
    validation_loader = DataLoader(DelegatingDataset(4), batch_size=BATCH_SIZE)
    trainer = fit_model(loader, validation_loader, callbacks=callbacks, accumulate_grad_batches=2)
    return observe_trainer(trainer) | {"callback_argument_length": len(callbacks)}


def case_stream(step_count):
    return observe_trainer(fit_model(DataLoader(ShuffledStream(step_count), batch_size=BATCH_SIZE)))


def case_custom_batch(step_count):
    return observe_trainer(fit_model(create_loader(step_count, collate_fn=CustomBatch)))


def case_tensor_subclass(step_count):
    def collate_samples(samples):
        return [torch.stack(column).as_subclass(CountingTensor) for column in zip(*samples, strict=True)]

    return observe_trainer(fit_model(create_loader(step_count, collate_fn=collate_samples)))


def case_trainer_lifetime(step_count):
    trainer = fit_model(create_loader(step_count))
    references = [weakref.ref(trainer), weakref.ref(trainer.lightning_module)]
    del trainer
    gc.collect()
    return {"is_retained": [reference() is not None for reference in references]}


def case_fabric(step_count):
    fabric = lightning.Fabric(accelerator="cpu", devices=1)
    model, optimizer, loader = create_training(step_count)
    wrapped_model, wrapped_optimizer = fabric.setup(model, optimizer)
    loader = fabric.setup_dataloaders(loader)
    for _ in range(EPOCH_COUNT):
        for batch in loader:
            wrapped_optimizer.zero_grad()
            fabric.backward(compute_loss(wrapped_model, batch))
            wrapped_optimizer.step()
    return observe_training(model, optimizer) | describe_attributes(fabric=fabric, loader=loader)
