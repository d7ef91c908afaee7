"""`save_arrays` with SIGKILL, concurrent readers and external changes to the file."""

import os
import signal

import h5py
import numpy as np

from sysmon.client.hdf5_writer import write_hdf5_arrays
from sysmon.client.once_logger import OnceLogger

SAVE_EPOCHS_SCRIPT = """
    import numpy
    with sysmon.Run("r") as run:
        for epoch in {epochs}:
            with run.epoch(epoch):
                assert run.save_arrays({{f"w{{index}}": numpy.full(64, epoch) for index in range(12)}})
"""


def list_complete_epochs(path):
    """Read every array in the file, and assert that each epoch has all of them."""
    with h5py.File(path) as file:
        epochs = sorted(int(name.removeprefix("epoch_")) for name in file)
        for epoch in epochs:
            arrays = {name: set(dataset[()]) for name, dataset in file[f"epoch_{epoch}"].items()}
            assert arrays == {f"w{index}": {epoch} for index in range(12)}
    return epochs


def get_written_bytes():
    with open("/proc/self/io") as file:
        return int(dict(line.split(": ") for line in file)["wchar"])


def test_saved_arrays_survive_sigkill_at_random_times(sandbox):
    code = """
        import itertools, random, h5py, numpy
        from sysmon.client.hdf5_writer import write_hdf5_arrays
        from sysmon.client.once_logger import OnceLogger
        generator = random.Random(0)
        for trial in range(300):
            path = f"{trial}.h5"
            read_end, write_end = os.pipe()
            if not (pid := os.fork()):
                for epoch in itertools.count():
                    arrays = {f"w{index}": numpy.full(64, epoch) for index in range(12)}
                    write_hdf5_arrays(path, f"epoch_{epoch}", arrays, OnceLogger())
                    os.write(write_end, b".")
            os.close(write_end)
            os.read(read_end, 1)
            time.sleep(generator.uniform(0, 0.01))  # Randomizes the time of SIGKILL within a save.
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            print(path, 1 + len(os.read(read_end, 4096)))
            os.close(read_end)
    """
    trials = [line.split() for line in sandbox.run_python(code).stdout.splitlines()]
    assert len(trials) == 300
    for name, saved_count in trials:
        epochs = list_complete_epochs(sandbox.directory / name)
        assert epochs in (list(range(int(saved_count))), list(range(int(saved_count) + 1)))


def test_sigkill_during_write_leaves_file_unchanged(sandbox):
    sandbox.run_python(SAVE_EPOCHS_SCRIPT.format(epochs=[0, 1]))
    expected = (sandbox.directory / "ws.h5").read_bytes()
    code = """
        import numpy
        class KillingArray:
            def __array__(self, *_, **__): os.kill(os.getpid(), signal.SIGKILL)
        sysmon.Run("r").save_arrays({"large": numpy.ones(2**18), "last": KillingArray()})
    """
    sandbox.run_python(code, status=-signal.SIGKILL)
    assert (sandbox.directory / "ws.h5").read_bytes() == expected
    sandbox.run_python(SAVE_EPOCHS_SCRIPT.format(epochs=[2, 3]))
    assert list_complete_epochs(sandbox.directory / "ws.h5") == [0, 1, 2, 3]


def test_save_does_not_rewrite_earlier_arrays(tmp_path):
    path = str(tmp_path / "ws.h5")
    large_array = np.ones(2**20)
    write_hdf5_arrays(path, "epoch_0", {"large": large_array}, OnceLogger())
    initial_bytes = get_written_bytes()
    for index in range(11):
        assert write_hdf5_arrays(path, "epoch_1", {"w": [index]}, OnceLogger()) == ["w"]
    assert get_written_bytes() - initial_bytes < large_array.nbytes / 10
    with h5py.File(path) as file:
        arrays = {name: dataset[0] for name, dataset in file["epoch_1"].items()}
    assert arrays == {"w": 10} | {f"w.{index + 1}": index for index in range(10)}


def test_open_reader_does_not_block_save_or_see_changes(sandbox):
    sandbox.run_python(SAVE_EPOCHS_SCRIPT.format(epochs=[0]))
    with h5py.File(sandbox.directory / "ws.h5") as reader:
        sandbox.run_python(SAVE_EPOCHS_SCRIPT.format(epochs=[1, 2, 3]))
        assert (list(reader), reader["epoch_0/w0"][0]) == (["epoch_0"], 0)
    assert list_complete_epochs(sandbox.directory / "ws.h5") == [0, 1, 2, 3]


def test_save_preserves_external_file_changes(sandbox):
    path = sandbox.directory / "ws.h5"
    target = sandbox.directory / "target.h5"
    path.symlink_to(target)
    sandbox.run_python(SAVE_EPOCHS_SCRIPT.format(epochs=[0, 1]))
    with h5py.File(path, "a") as file:
        del file["epoch_0"]
    os.chmod(path, 0o640)
    sandbox.run_python(SAVE_EPOCHS_SCRIPT.format(epochs=[2, 3]))
    assert (list_complete_epochs(target), target.stat().st_mode & 0o777) == ([1, 2, 3], 0o640)
    target.unlink()
    sandbox.run_python(SAVE_EPOCHS_SCRIPT.format(epochs=[4, 5]))
    assert list_complete_epochs(target) == [4, 5]


def test_float8_tensor_is_saved_as_float32(sandbox):
    sandbox.run_python("""
        import torch
        assert sysmon.Run("r").save_arrays({"w": torch.tensor([1.5]).to(torch.float8_e4m3fn)})
    """)
    with h5py.File(sandbox.directory / "ws.h5") as file:
        assert (file["no_epoch/w"].dtype, file["no_epoch/w"][0]) == (np.float32, 1.5)
