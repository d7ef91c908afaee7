"""The options from which a training script is generated, and the constraints between them."""

from dataclasses import dataclass

# Repeating a value raises its probability.
CHOICES = {
    "structure": ("flat", "flat", "epoch_function", "step_function", "class"),
    "wrapper": ("none", "enumerate", "tqdm", "enumerate_tqdm", "tqdm_enumerate"),
    "epoch_loop": ("from_zero", "from_zero", "from_one", "tqdm", "resumed", "other_name", "while"),
    "loader": ("tensors", "tensors", "dictionaries", "iterable", "stateful", "none"),
    "last_batch": ("full", "short", "short", "drop_last"),
    "worker_count": (0, 0, 0, 0, 0, 0, 0, 1),
    "prefetch": (
        *("none", "none", "none", "lookahead_1", "lookahead_2"),
        *("grouped", "thread", "persistent_thread"),
    ),
    "accumulation_count": (1, 1, 2, 3, 4),
    "division": ("none", "inline", "assignment", "in_place", "reciprocal"),
    "leftover": ("flush_in_loop", "flush_after_loop", "carry_by_counter", "carry_by_index"),
    "reduction": ("mean", "mean", "sum"),
    "uses_scaler": (False, False, True),
    "optimizers": ("one", "one", "one", "shared_loss", "separate_losses", "alternating"),
    "optimizer_class": ("SGD", "AdamW", "RMSprop"),
    "validation": ("none", "epoch", "epoch", "second_epoch", "by_step", "by_batch", "by_step_and_epoch"),
    "gradient_mode": ("no_grad", "decorator", "inference_mode", "enabled"),
    "final_evaluation": ("none", "none", "test", "test", "validate"),
    "checkpoint": ("none", "none", "epoch", "by_step", "final"),
    "checkpoint_format": ("path", "file_object", "safetensors"),
    "batch_size": (3, 4, 5, 8),
    "epoch_count": (1, 2, 2, 3, 3),
    "full_batch_count": (5, 6, 7, 8, 9),
}
RESUMED_EPOCH = 40
RESUMED_BATCH_COUNT = 2  # The batches that a stateful loader had consumed when its state was saved.
STEP_INTERVAL = 2  # Optimizer steps between mid-epoch validations or saves.
BATCH_INTERVAL = 3  # Batches between mid-epoch validations.
EVALUATION_BATCH_SIZE = 6
EVALUATION_SAMPLE_COUNTS = {"validate": 14, "test": 23}


@dataclass
class Ingredients:
    structure: str
    wrapper: str
    epoch_loop: str
    loader: str
    last_batch: str
    worker_count: int
    prefetch: str
    accumulation_count: int
    division: str
    leftover: str
    reduction: str
    uses_scaler: bool
    optimizers: str
    optimizer_class: str
    validation: str
    gradient_mode: str
    final_evaluation: str
    checkpoint: str
    checkpoint_format: str
    batch_size: int
    epoch_count: int
    full_batch_count: int
    remainder: int  # The samples beyond the last full batch.

    @property
    def sample_count(self):
        return self.full_batch_count * self.batch_size + self.remainder

    @property
    def batch_sizes(self):
        short_batch = [self.remainder] if self.last_batch == "short" else []
        return [self.batch_size] * self.full_batch_count + short_batch

    @property
    def uses_prefetch_thread(self):
        return self.prefetch in ("thread", "persistent_thread")

    @property
    def has_second_loss(self):
        return self.optimizers in ("separate_losses", "alternating")

    @property
    def resumes_in_mid_epoch(self):
        return self.epoch_loop == "resumed" and self.loader == "stateful"

    @property
    def has_ambiguous_loss(self):
        return self.reduction == "sum" and self.batch_size == self.accumulation_count


def draw_ingredients(random, allows_fork):
    """Draw until the combination is valid. `allows_fork` is false if the process has other threads."""
    while True:
        values = {name: random.choice(choices) for name, choices in CHOICES.items()}
        remainder = 0 if values["last_batch"] == "full" else random.randrange(1, values["batch_size"])
        ingredients = Ingredients(**values, remainder=remainder)
        _reset_inapplicable_options(ingredients, allows_fork)
        if not _has_unspecified_loss(ingredients):
            return ingredients


def _reset_inapplicable_options(ingredients, allows_fork):
    if ingredients.loader == "none":
        if ingredients.prefetch != "grouped":
            ingredients.prefetch = "none"
        # Without a DataLoader, batch sizes are unknown and can't weight the loss.
        ingredients.last_batch, ingredients.remainder = "full", 0
    if not allows_fork or ingredients.uses_prefetch_thread or ingredients.loader in ("none", "stateful"):
        ingredients.worker_count = 0
    if ingredients.accumulation_count == 1:
        ingredients.division, ingredients.leftover = "none", "none"
        if ingredients.prefetch == "grouped":
            ingredients.prefetch = "none"
    if ingredients.prefetch == "grouped":
        ingredients.leftover = "flush_in_loop"
    elif ingredients.leftover == "flush_in_loop" and ingredients.resumes_in_mid_epoch:
        ingredients.leftover = "flush_after_loop"
    if ingredients.optimizers == "alternating" and ingredients.prefetch == "grouped":
        ingredients.optimizers = "separate_losses"
    if ingredients.validation == "second_epoch":
        ingredients.epoch_count = max(2, ingredients.epoch_count)
    if ingredients.final_evaluation == "validate" and ingredients.validation != "epoch":
        ingredients.final_evaluation = "test"


def _has_unspecified_loss(ingredients):
    """Whether a summed loss is ambiguous in only some steps, for which no result is specified."""
    count = ingredients.accumulation_count
    if ingredients.reduction != "sum" or count == 1 or ingredients.has_ambiguous_loss:
        return False
    batch_counts = {len(ingredients.batch_sizes)}
    if ingredients.resumes_in_mid_epoch:
        batch_counts.add(len(ingredients.batch_sizes) - RESUMED_BATCH_COUNT)
    leftover_counts = {batch_count % count for batch_count in batch_counts}
    micro_batch_counts = {count, *leftover_counts, *(count + leftover for leftover in leftover_counts)}
    return not micro_batch_counts.isdisjoint(ingredients.batch_sizes)
