"""Trains a two-layer network to classify points on concentric rings. `make demo` runs it with only NumPy."""

import numpy as np

import sysmon

EPOCH_COUNT = 3
BATCH_SIZE = 256
HIDDEN_SIZE = 512
RING_COUNT = 4
LEARNING_RATE = 0.05

rng = np.random.default_rng(0)


def generate_dataset(sample_count):
    """Return points as (x, y, 1), where the constant is the bias input, and the ring index of each."""
    labels = rng.integers(RING_COUNT, size=sample_count)
    angles = rng.uniform(0, 2 * np.pi, sample_count)
    radii = 1 + labels + rng.normal(0, 0.2, sample_count)
    return np.stack([radii * np.cos(angles), radii * np.sin(angles), np.ones(sample_count)], 1), labels


def compute_activations(inputs):
    """Return the hidden activations and the class probabilities."""
    hidden = np.maximum(inputs @ hidden_weights, 0)
    logits = hidden @ output_weights
    exponentials = np.exp(logits - logits.max(1, keepdims=True))
    return hidden, exponentials / exponentials.sum(1, keepdims=True)


def train_batch(inputs, labels):
    """Update the weights in place, and return the cross-entropy loss."""
    hidden, probabilities = compute_activations(inputs)
    logit_gradients = (probabilities - np.eye(RING_COUNT)[labels]) / len(inputs)
    hidden_weights[:] -= LEARNING_RATE * inputs.T @ (logit_gradients @ output_weights.T * (hidden > 0))
    output_weights[:] -= LEARNING_RATE * hidden.T @ logit_gradients
    return -np.log(probabilities[np.arange(len(labels)), labels]).mean()


hidden_weights = rng.normal(0, 0.3, (3, HIDDEN_SIZE))
output_weights = np.zeros((HIDDEN_SIZE, RING_COUNT))
train_points, train_labels = generate_dataset(BATCH_SIZE * 2000)
validation_points, validation_labels = generate_dataset(20_000)

with sysmon.Run("rings", epochs=EPOCH_COUNT, config={"lr": LEARNING_RATE, "hidden": HIDDEN_SIZE}) as run:
    for epoch in range(EPOCH_COUNT):
        with run.epoch(epoch):
            with run.phase("train"):
                for indices in run.batches(rng.permutation(len(train_points)).reshape(-1, BATCH_SIZE)):
                    loss = train_batch(train_points[indices], train_labels[indices])
                    run.step({"loss": loss}, samples=BATCH_SIZE)
            with run.phase("validate"):
                _, probabilities = compute_activations(validation_points)
                accuracy = (probabilities.argmax(1) == validation_labels).mean()
                run.log({"accuracy": accuracy})
            print(f"epoch {epoch}: accuracy {accuracy:.3f}")
