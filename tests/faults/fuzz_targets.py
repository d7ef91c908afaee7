"""One fuzz target for each of sysmon's parsers. A target may reject its input, but must not crash.

`python -m tests.faults.fuzz_targets NAME [libFuzzer's options]` fuzzes the target NAME with atheris.
"""

# ruff: noqa: E501

import contextlib
import gzip
import logging
import sys
import tempfile
import warnings
from pathlib import Path

if __name__ == "__main__":
    import atheris

with atheris.instrument_imports(include=["sysmon"]) if __name__ == "__main__" else contextlib.nullcontext():
    import orjson

    from sysmon.analysis.offline.loader import guard_recordings, load_runs
    from sysmon.analysis.stream_analyzer import StreamAnalyzer
    from sysmon.collectors.kernel_files import KernelPaths
    from sysmon.collectors.process import ProcessTable
    from sysmon.daemon import settings
    from sysmon.errors import InvalidEventError, SysmonError
    from sysmon.schema.event_parser import parse_event
    from sysmon.store.reader import read
    from sysmon.tracking.peer import Peer
    from sysmon.tracking.run_tracker import RunTracker
    from sysmon.trainer_logs import importer
    from sysmon.views import summary, tail

ROOT = Path(__file__).parents[2]


def fuzz_event_parser(data, directory):
    """Also run the tracker and the analysis, because they do not validate a parsed event again."""
    tracker = RunTracker(ProcessTable(KernelPaths()))
    peer = Peer(0, 0, [])
    analyzer = StreamAnalyzer(live=True)
    for line in data.split(b"\n"):
        with contextlib.suppress(InvalidEventError):
            event = parse_event(line)
            if event.ask:
                continue
            for run_event in tracker.apply_event(peer, event):
                record = run_event.build_record("node")
                orjson.dumps([record, *analyzer.process_record(record)])


def fuzz_recording_reader(data, directory):
    path = directory / "x.json"
    path.write_bytes(data)
    with contextlib.suppress(SysmonError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with guard_recordings([str(path)]):
            texts = [summary.format_summary(run.summary) for run in load_runs([str(path)])]
        assert all(text.replace("\n", "").isprintable() for text in texts)
        assert all(tail.format_record(record).isprintable() for record in read(path))


def fuzz_log_importer(data, directory):
    path = directory / "x.log"
    path.write_bytes(data)
    output = directory / "x.json"
    output.unlink(missing_ok=True)
    with contextlib.suppress(SysmonError):
        assert importer.import_log(str(path), str(output)).run_count == len(load_runs([str(output)]))


def fuzz_config_loader(data, directory):
    (directory / "x.toml").write_bytes(data)
    with contextlib.suppress(SysmonError):
        settings.load_settings({"config": "x.toml"}, {}, str(directory)).get_warnings()


def _build_recording_seed():
    lines = gzip.decompress((ROOT / "tests/analysis/recordings/straggler.jsonl.gz").read_bytes()).splitlines()
    line_with_steps = next(line for line in lines if b"seconds_by_rank" in line)
    return b"\n".join([*lines[:2], line_with_steps, *lines[-3:]])


SEEDS_BY_TARGET = {
    fuzz_event_parser: b"""{"event": "run_start", "run": "r", "run_id": "a", "rank": 0, "world_size": 2, "epochs": 3, "config": {"a": [1]}}
{"event": "phase_start", "epoch": 1, "phase": "train", "time": 1700000000.5, "batch": 0, "batches": 9}
{"event": "step", "samples": 8, "seconds": 0.5, "metrics": {"loss": "NaN"}, "time": "2027-01-02T17:10:39Z"}
{"quiet":true,"event":"tally","time":1.5,"tally":[1,"train",0,[0.5,8,null],["data_wait",1,0.1],["a",1.0,8]]}
{"event": "tally", "rank": 1, "step": 4, "tally": {"epoch": 1, "phase": "train", "samples": 2, "step_worst_seconds": 1, \
"events": {"step": {"count": 2, "seconds": 1.5}}, "metrics": {"a": {"mean": 1, "weight": 2}}, "step_histogram": {"0.5": 2}}}
{"event": "log", "group": "acc", "metrics": {"top1": 70}, "at": {"epoch": 1, "phases": ["validate"], "step": 4}}
{"event": "epoch_end", "epoch": 1, "error": "KeyError", "gpus": {"cuda": "0", "allocator": [1, 2, 3]}}
{"event": "run_end", "rank": 0, "exit_code": 1, "cause": "disk_full"}
{"event": "run_end", "rank": 1, "signal": "SIGTERM"}""",
    fuzz_recording_reader: _build_recording_seed(),
    fuzz_log_importer: b"""[01/02 17:10:39] json_stats: {"_type": "train_iter", "epoch": "1/2", "iter": "10/20", "dt": 0.5, "dt_data": 0.1, "loss": 1}
2027-01-02 17:10:49 json_stats: {"_type": "train_epoch", "epoch": "1/2", "gpu_mem": "1.5G", "loss": NaN}
json_stats: {"split": "val_iter", "cur_iter": "3", "time_diff": 0.25}""",
    fuzz_config_loader: (ROOT / "service/sysmon.toml")
    .read_bytes()
    .replace(b"\n# ", b"\n## ")
    .replace(b"\n#", b"\n"),
}

if __name__ == "__main__":
    logging.disable()
    target = globals()[sys.argv[1]]
    with tempfile.TemporaryDirectory(dir="/dev/shm") as temporary_directory:
        corpus = Path(temporary_directory, "corpus")
        corpus.mkdir()
        (corpus / "seed").write_bytes(SEEDS_BY_TARGET[target])
        atheris.Setup(
            [sys.argv[0], str(corpus), *sys.argv[2:]], lambda data: target(data, Path(temporary_directory))
        )
        atheris.Fuzz()
