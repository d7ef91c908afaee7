from pytest import approx

from tests.support.sandbox import get_step_table
from tests.support.training_scripts import build_script

SCRIPT_PREFIX = """
import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

def create_rows(count):
    return [{"input_ids": torch.randint(50, (6,)), "labels": index % 2} for index in range(count)]

def create_trainer(data=create_rows(38), callbacks=None, **options):
    sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
    arguments = TrainingArguments(
        "out", per_device_train_batch_size=4, per_device_eval_batch_size=4, use_cpu=True, report_to=[],
        disable_tqdm=True, **options,
    )
    model = BertForSequenceClassification(BertConfig(vocab_size=50, **sizes))
    return Trainer(model, arguments, train_dataset=data, eval_dataset=create_rows(12), callbacks=callbacks)
"""


def test_unmodified_script_records_epochs_phases_steps_and_metrics(sandbox):
    code = """
        trainer = create_trainer(
            num_train_epochs=2, gradient_accumulation_steps=2, eval_strategy="epoch", save_strategy="epoch",
            logging_steps=1,
        )
        trainer.train()
        trainer.predict(create_rows(8))
        print(sum([row["loss"] for row in trainer.state.log_history if "loss" in row][5:]) / 5)
        print(*(row["eval_loss"] for row in trainer.state.log_history if "eval_loss" in row))
    """
    result = sandbox.run_instrumented(build_script(SCRIPT_PREFIX, code))
    assert "sysmon:" not in result.stderr
    [run] = sandbox.summarize_runs()
    phases = [("train", 5), ("validate", 3), ("checkpoint", 0)]
    assert get_step_table(run) == [
        *((epoch, *phase) for epoch in (0, 1) for phase in phases),
        (None, "predict", 2),
    ]
    train_phase, validate_phase, _ = run["epochs"][1]["phases"]
    assert (train_phase["samples"], validate_phase["samples"]) == (38, 12)
    assert train_phase["events"]["backward_pass"]["count"] == 10
    assert train_phase["metrics"]["loss"] == approx(float(result.stdout.split()[-3]))
    assert validate_phase["metrics"] == {"eval_loss": float(result.stdout.split()[-1])}


def test_callback_records_infinite_stream_and_resumed_epoch(sandbox):
    sandbox.start_daemon()
    code = """
        from sysmon.integrations.transformers import SysmonCallback
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                while True: yield from create_rows(1)
        with sysmon.Run("stream"):
            options = dict(max_steps=6, eval_strategy="steps", eval_steps=3, save_strategy="no")
            create_trainer(Stream(), [SysmonCallback()], **options).train()
        create_trainer(num_train_epochs=2, save_steps=14).train()
        callbacks = [SysmonCallback("resumed")]
        resumed = create_trainer(callbacks=callbacks, num_train_epochs=3, save_strategy="no")
        resumed.train("out/checkpoint-14")
    """
    sandbox.run_python(build_script(SCRIPT_PREFIX, code))
    stream, resumed = sandbox.summarize_runs()
    assert get_step_table(stream) == [(None, "train", 6), (None, "validate", 6)]
    assert stream["phases"][0]["samples"] == approx(24, abs=4)
    assert get_step_table(resumed) == [(1, "train", 6), (2, "train", 10)]
    assert sandbox.wait_for_record(trigger="phase_end", run="resumed")["progress"]["batch"] == 10


def test_evaluation_on_training_set_records_its_loss(sandbox):
    code = """
        trainer = create_trainer(num_train_epochs=1, save_strategy="no")
        print(trainer.evaluate({"train": create_rows(8), "held_out": create_rows(8)})["eval_train_loss"])
    """
    printed_loss = float(sandbox.run_instrumented(build_script(SCRIPT_PREFIX, code)).stdout.split()[-1])
    [validate_phase] = sandbox.summarize_runs()[0]["phases"]
    assert validate_phase["metrics"].keys() == {"eval_train_loss", "eval_held_out_loss"}
    assert validate_phase["metrics"]["eval_train_loss"] == printed_loss
