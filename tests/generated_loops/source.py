"""Renders ingredients as the source text of a PyTorch training script that doesn't import sysmon."""

import re
import textwrap

from tests.generated_loops import snippets
from tests.generated_loops.ingredients import (
    BATCH_INTERVAL,
    EVALUATION_BATCH_SIZE,
    EVALUATION_SAMPLE_COUNTS,
    STEP_INTERVAL,
)

# The variables that helper functions receive as arguments, and that a class stores as attributes.
STATE_NAMES = (
    *("logger", "model", "critic", "optimizer", "second_optimizer", "scaler"),
    *("train_loader", "validation_loader", "test_loader", "batch_queue", "global_step", "micro_step"),
)
COUNTER_NAMES = ("global_step", "micro_step")


def indent_lines(lines):
    return textwrap.indent("\n".join(lines), "    ").splitlines()


def render_block(header, lines):
    return [header, *indent_lines(lines)]


def find_names(names, lines):
    return [name for name in names if re.search(rf"\b{name}\b", "\n".join(lines))]


class ScriptRenderer:
    """The script logs each epoch, batch and update, so that the ground truth can be verified."""

    def __init__(self, ingredients):
        self.ingredients = ingredients
        self.functions = []
        self.optimizer_names = ["optimizer"]
        if ingredients.optimizers != "one":
            self.optimizer_names.append("second_optimizer")

    def render_script(self, module_level_name=None):
        """Define `main(name)`, or with `module_level_name`, train at module level under that name."""
        setup, training = self.render_setup(), self.render_training()
        if self.ingredients.structure == "class":
            methods = [*render_block("def __init__(self, name):", setup), ""]
            methods += render_block("def fit(self):", training)
            text = "\n".join(render_block("class Trainer:", methods))
            self.functions.append(re.sub(rf"\b({'|'.join(STATE_NAMES)})\b", r"self.\1", text))
            body = ["Trainer(name).fit()"]
        else:
            body = [*setup, "", *training]
        if module_level_name:
            body = [f'name = "{module_level_name}"', *body]
        else:
            body = render_block("def main(name):", body)
        return snippets.prepend_definitions([self.render_constants(), *self.functions, "\n".join(body)])

    def render_constants(self):
        ingredients = self.ingredients
        return "\n".join(
            [
                f"EPOCHS = {ingredients.epoch_count}",
                f"BATCH_SIZE = {ingredients.batch_size}",
                f"ACCUMULATION_STEPS = {ingredients.accumulation_count}",
            ]
        )

    def render_loader(self, sample_count, batch_size, *options):
        kind = self.ingredients.loader
        tensors = f"*create_samples({sample_count})"
        if kind == "none":
            return f"split_batches({tensors}, {batch_size})"
        dataset = {"dictionaries": "RecordDataset", "iterable": "SampleStream"}.get(kind, "TensorDataset")
        loader = "StatefulDataLoader" if kind == "stateful" else "DataLoader"
        return f"{loader}({', '.join([f'{dataset}({tensors})', f'batch_size={batch_size}', *options])})"

    def render_setup(self):
        ingredients = self.ingredients
        options = ["shuffle=True"] if ingredients.loader in ("tensors", "dictionaries") else []
        if ingredients.last_batch == "drop_last":
            options.append("drop_last=True")
        if ingredients.worker_count:
            options.append(f"num_workers={ingredients.worker_count}")
        lines = ["logger = logging.getLogger(name)"]
        lines.append(f"train_loader = {self.render_loader(ingredients.sample_count, 'BATCH_SIZE', *options)}")
        if ingredients.validation != "none":
            loader = self.render_loader(EVALUATION_SAMPLE_COUNTS["validate"], EVALUATION_BATCH_SIZE)
            lines.append(f"validation_loader = {loader}")
        if ingredients.final_evaluation == "test":
            loader = self.render_loader(EVALUATION_SAMPLE_COUNTS["test"], EVALUATION_BATCH_SIZE)
            lines.append(f"test_loader = {loader}")
        lines.append("model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))")
        owners = ["model[0]", "model[2]"] if ingredients.optimizers == "shared_loss" else ["model"]
        if ingredients.has_second_loss:
            lines.append("critic = nn.Linear(4, 1)")
            owners.append("critic")
        for name, owner in zip(self.optimizer_names, owners, strict=True):
            lines.append(f"{name} = torch.optim.{ingredients.optimizer_class}({owner}.parameters(), lr=0.01)")
        if ingredients.uses_scaler:
            lines.append('scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, growth_interval=3)')
        lines.append("global_step = 0")
        if ingredients.leftover == "carry_by_counter":
            lines.append("micro_step = 0")
        return lines

    def render_training(self):
        ingredients = self.ingredients
        lines = []
        if ingredients.epoch_loop == "resumed":
            lines += ['state = torch.load("resume.pt")', 'model.load_state_dict(state["weights"])']
            lines.append('start_epoch = state["next_epoch"]')
        if ingredients.resumes_in_mid_epoch:
            lines.append('train_loader.load_state_dict(torch.load(f"resume_{BATCH_SIZE}.pt"))')
        if ingredients.prefetch == "persistent_thread":
            lines.append("batch_queue = start_producer(train_loader, EPOCHS)")
        lines += self.render_epoch_loop()
        if ingredients.checkpoint == "final":
            lines += self.render_save()
        if ingredients.final_evaluation != "none":
            loader = "test_loader" if ingredients.final_evaluation == "test" else "validation_loader"
            lines += self.render_evaluation(loader)
        return lines

    def render_epoch_loop(self):
        ingredients = self.ingredients
        header, epoch_index = {
            "from_zero": ("for epoch in range(EPOCHS):", "epoch"),
            "from_one": ("for epoch in range(1, EPOCHS + 1):", "(epoch - 1)"),
            "tqdm": ("for epoch in tqdm(range(EPOCHS)):", "epoch"),
            "resumed": ("for epoch in range(start_epoch, start_epoch + EPOCHS):", "(epoch - start_epoch)"),
            "other_name": ("for round_number in range(1, EPOCHS + 1):", "(round_number - 1)"),
            "while": ("while completed_count < EPOCHS:", "completed_count"),
        }[ingredients.epoch_loop]
        body = ["model.train()", *self.render_batch_loop()]
        if ingredients.structure in ("epoch_function", "step_function"):
            body = self.extract_function("train_one_epoch", body)
        body.insert(0, 'logger.info("pass")')
        if ingredients.validation in ("epoch", "by_step_and_epoch"):
            body += self.render_evaluation("validation_loader")
        elif ingredients.validation == "second_epoch":
            body += render_block(f"if {epoch_index} % 2 == 1:", self.render_evaluation("validation_loader"))
        if ingredients.checkpoint == "epoch":
            body += self.render_save()
        if ingredients.epoch_loop == "while":
            return ["completed_count = 0", *render_block(header, [*body, "completed_count += 1"])]
        return render_block(header, body)

    def render_batch_loop(self):
        ingredients = self.ingredients
        iterable = {
            "lookahead_1": "LookaheadLoader(train_loader)",
            "lookahead_2": "prefetch_batches(train_loader, depth=2)",
            "thread": "load_in_background(train_loader)",
            "persistent_thread": "iter(batch_queue.get, None)",
        }.get(ingredients.prefetch, "train_loader")
        if ingredients.prefetch == "grouped":
            return self.render_grouped_loop(iterable)
        header = {
            "none": "for batch in {}:",
            "enumerate": "for index, batch in enumerate({}):",
            "tqdm": "for batch in tqdm({}, leave=False):",
            "enumerate_tqdm": "for index, batch in enumerate(tqdm({}, leave=False)):",
            "tqdm_enumerate": "for index, batch in tqdm(enumerate({}), leave=False):",
        }[ingredients.wrapper].format(iterable)
        has_length = ingredients.loader != "iterable"
        batch_count = "len(train_loader)" if has_length else len(ingredients.batch_sizes)
        condition = {
            "none": None,
            "flush_in_loop": f"(index + 1) % ACCUMULATION_STEPS == 0 or index + 1 == {batch_count}",
            "carry_by_counter": "micro_step % ACCUMULATION_STEPS == 0",
        }.get(ingredients.leftover, "(index + 1) % ACCUMULATION_STEPS == 0")
        body = self.render_batch(condition)
        if ingredients.structure == "step_function":
            body = self.extract_function("train_step", body)
        body += self.render_batch_validation()
        flush = []
        if ingredients.leftover == "flush_after_loop":
            flush = render_block("if (index + 1) % ACCUMULATION_STEPS != 0:", self.render_update())
        if "enumerate" not in ingredients.wrapper and find_names(["index"], body + flush):
            return ["index = -1", *render_block(header, ["index += 1", *body]), *flush]
        return [*render_block(header, body), *flush]

    def render_grouped_loop(self, iterable):
        """Fetch all micro-batches of a step before their backward passes."""
        if "tqdm" in self.ingredients.wrapper:
            iterable = f"tqdm({iterable}, leave=False)"
        batch = [*self.render_unpacking(), *self.render_first_loss(), *self.render_second_loss()]
        if self.ingredients.structure == "step_function":
            batch = self.extract_function("train_step", batch)
        batch = ["index += 1", *batch, *self.render_batch_validation()]
        body = [*render_block("for batch in micro_batches:", batch), *self.render_update()]
        header = "while micro_batches := list(itertools.islice(iterator, ACCUMULATION_STEPS)):"
        return [f"iterator = iter({iterable})", "index = -1", *render_block(header, body)]

    def render_batch(self, update_condition):
        def apply_condition(lines):
            return render_block(f"if {update_condition}:", lines) if update_condition else lines

        lines = self.render_unpacking()
        if self.ingredients.leftover == "carry_by_counter":
            lines.append("micro_step += 1")
        lines += self.render_first_loss()
        if self.ingredients.optimizers == "alternating":
            lines += apply_condition(self.render_optimizer_step("optimizer"))
            return lines + self.render_second_loss() + apply_condition(self.render_update(first_index=1))
        return lines + self.render_second_loss() + apply_condition(self.render_update())

    def render_unpacking(self):
        if self.ingredients.loader == "dictionaries":
            return ['inputs, targets = batch["inputs"], batch["targets"]']
        return ["inputs, targets = batch"]

    def render_first_loss(self):
        return self.render_backward("loss", "loss", "F.mse_loss(model(inputs), targets{})")

    def render_second_loss(self):
        if not self.ingredients.has_second_loss:
            return []
        return self.render_backward("critic_loss", "loss_2", "F.l1_loss(critic(inputs), targets + 5{})")

    def render_backward(self, variable, metric, template):
        ingredients = self.ingredients
        expression = template.format("")
        if ingredients.reduction == "sum":
            expression = template.format(', reduction="sum"') + " / len(inputs)"
        lines = [f"{variable} = {expression}"]
        lines.append(f'logger.info("{metric} %r %d", {variable}.item(), len(inputs))')
        lines += {
            "assignment": [f"{variable} = {variable} / ACCUMULATION_STEPS"],
            "in_place": [f"{variable} /= ACCUMULATION_STEPS"],
            "reciprocal": [f"{variable} = {variable} * (1 / ACCUMULATION_STEPS)"],
        }.get(ingredients.division, [])
        root = f"({variable} / ACCUMULATION_STEPS)" if ingredients.division == "inline" else variable
        if ingredients.uses_scaler:
            root = f"scaler.scale({root.strip('()')})"
        return [*lines, f"{root}.backward()"]

    def render_optimizer_step(self, name):
        step = f"scaler.step({name})" if self.ingredients.uses_scaler else f"{name}.step()"
        return [step, f"{name}.zero_grad()"]

    def render_update(self, first_index=0):
        lines = []
        for name in self.optimizer_names[first_index:]:
            lines += self.render_optimizer_step(name)
        if self.ingredients.uses_scaler:
            lines.append("scaler.update()")
        lines += ["global_step += 1", 'logger.info("update")']
        periodic = []
        if self.ingredients.validation in ("by_step", "by_step_and_epoch"):
            periodic += self.render_evaluation("validation_loader")
        if self.ingredients.checkpoint == "by_step":
            periodic += self.render_save()
        return lines + (render_block(f"if global_step % {STEP_INTERVAL} == 0:", periodic) if periodic else [])

    def render_batch_validation(self):
        if self.ingredients.validation != "by_batch":
            return []
        evaluation = self.render_evaluation("validation_loader")
        return render_block(f"if (index + 1) % {BATCH_INTERVAL} == 0:", evaluation)

    def render_evaluation(self, loader):
        """A flat script repeats the loop at each use; the other structures call `evaluate`."""
        mode = self.ingredients.gradient_mode
        is_inline = self.ingredients.structure == "flat" and mode != "decorator"
        body = [*self.render_unpacking(), "error = F.mse_loss(model(inputs), targets)"]
        body.append('logger.info("evaluation %r %d", error.item(), len(inputs))')
        loop = render_block(f"for batch in {loader if is_inline else 'loader'}:", body)
        if mode in ("no_grad", "inference_mode"):
            loop = render_block(f"with torch.{mode}():", loop)
        lines = ["model.eval()", *loop, "model.train()"]
        if is_inline:
            return lines
        decorators = ["@torch.no_grad()"] if mode == "decorator" else []
        function = "\n".join(decorators + render_block("def evaluate(model, loader, logger):", lines))
        if function not in self.functions:
            self.functions.append(function)
        return [f"evaluate(model, {loader}, logger)"]

    def render_save(self):
        path = 'f"{logger.name}.checkpoint"'
        state = '{"weights": model.state_dict(), "moments": optimizer.state_dict()}'
        lines = {
            "path": [f"torch.save({state}, {path})"],
            "file_object": render_block(f'with open({path}, "wb") as file:', [f"torch.save({state}, file)"]),
            "safetensors": [f"save_file(model.state_dict(), {path})"],
        }[self.ingredients.checkpoint_format]
        return [*lines, 'logger.info("save")']

    def extract_function(self, name, body):
        """Move `body` to a helper function that returns the counters, and return the call."""
        parameters = find_names(STATE_NAMES, body)
        if name == "train_step":
            parameters += find_names(("batch", "index"), body)
        call = f"{name}({', '.join(parameters)})"
        counters = ", ".join(find_names(COUNTER_NAMES, body))
        return_statement = [f"return {counters}"] if counters else []
        self.functions.append("\n".join(render_block(f"def {call}:", body + return_statement)))
        return [f"{counters} = {call}" if counters else call]
