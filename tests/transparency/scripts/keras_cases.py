"""Keras on the PyTorch backend."""

import keras
from probes import (
    BATCH_SIZE,
    EPOCH_COUNT,
    compute_digest,
    count_calls,
    create_tensors,
    describe_attributes,
    save_pickle,
)
from torch.utils.data import DataLoader
from user_code_cases import DelegatingDataset


@count_calls
class CountingCallback(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs):
        print(epoch, logs, self.params)


@count_calls
class CountingMetric(keras.metrics.MeanAbsoluteError):
    def result(self):
        return super().result()


@count_calls
class CountingSequence(keras.utils.PyDataset):
    def __init__(self, step_count):
        super().__init__()
        self.arrays = create_arrays(step_count)

    def __len__(self):
        return len(self.arrays[0]) // BATCH_SIZE

    def __getitem__(self, index):
        return tuple(array[index * BATCH_SIZE : (index + 1) * BATCH_SIZE] for array in self.arrays)


def create_arrays(step_count):
    return tuple(tensor.numpy() for tensor in create_tensors(step_count))


def fit_model(*data, metrics=None, callbacks=(), **options):
    keras.utils.set_random_seed(0)
    layers = [keras.Input((4,)), keras.layers.Dense(8), keras.layers.Dropout(0.1), keras.layers.Dense(1)]
    model = keras.Sequential(layers)
    model.compile("adam", "mse", metrics=metrics)
    callbacks = [*callbacks, CountingCallback()]
    history = model.fit(*data, epochs=EPOCH_COUNT, callbacks=callbacks, verbose=0, **options)
    return model, {
        "weights": compute_digest(model.get_weights()),
        "history": history.history,
        "callback_types": [type(callback).__name__ for callback in callbacks],
        "attributes": describe_attributes(model=model, optimizer=model.optimizer, history=history),
    }


def case_arrays_with_validation_and_checkpoints(step_count):
    model, observations = fit_model(
        *create_arrays(step_count),
        batch_size=BATCH_SIZE,
        validation_data=create_arrays(4),
        callbacks=[keras.callbacks.ModelCheckpoint("model.weights.h5", save_weights_only=True)],
    )
    save_pickle("model", model, is_deterministic=False)
    return observations | {
        "evaluation": model.evaluate(*create_arrays(4), verbose=0),
        "predictions": compute_digest(model.predict(create_arrays(4)[0], verbose=0)),
    }


def case_sequence_and_custom_metric(step_count):
    return fit_model(CountingSequence(step_count), metrics=[CountingMetric()])[1]


def case_data_loader(step_count):
    return fit_model(DataLoader(DelegatingDataset(step_count), batch_size=BATCH_SIZE, shuffle=True))[1]


def case_callback_list(step_count):
    callback_list = keras.callbacks.CallbackList([CountingCallback()], add_history=True)
    callback_types = [type(callback).__name__ for callback in callback_list.callbacks]
    return fit_model(*create_arrays(step_count), batch_size=BATCH_SIZE)[1] | {"list_types": callback_types}
