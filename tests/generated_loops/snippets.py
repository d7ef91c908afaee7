"""Imports and definitions that a generated script includes if it uses them."""

import re

IMPORTS = {
    "collections": "import collections",
    "itertools": "import itertools",
    "logging": "import logging",
    "queue": "import queue",
    "sys": "import sys",
    "threading": "import threading",
    "torch": "import torch",
    "F": "import torch.nn.functional as F",
    "nn": "from torch import nn",
    "DataLoader": "from torch.utils.data import DataLoader",
    "TensorDataset": "from torch.utils.data import TensorDataset",
    "StatefulDataLoader": "from torchdata.stateful_dataloader import StatefulDataLoader",
    "save_file": "from safetensors.torch import save_file",
    "tqdm": "from tqdm import tqdm",
}

# The root logger keeps its default configuration, so that sysmon's warnings still go to stderr.
LOGGING_SETUP = """
handler = logging.StreamHandler(sys.stdout)
handler.setFormatter(logging.Formatter("%(name)s %(message)s"))
logging.getLogger("training").handlers = [handler]
logging.getLogger("training").setLevel(logging.INFO)
"""

DEFINITIONS = {
    "create_samples": """
def create_samples(count):
    inputs = torch.randn(count, 4)
    return inputs, inputs.sum(dim=1, keepdim=True) + torch.randn(count, 1)
""",
    "split_batches": """
def split_batches(inputs, targets, batch_size):
    return list(zip(inputs.split(batch_size), targets.split(batch_size)))
""",
    "RecordDataset": """
class RecordDataset(torch.utils.data.Dataset):
    def __init__(self, inputs, targets):
        self.inputs, self.targets = inputs, targets

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return {"path": f"{index}.png", "inputs": self.inputs[index], "targets": self.targets[index]}
""",
    "SampleStream": """
class SampleStream(torch.utils.data.IterableDataset):
    def __init__(self, inputs, targets):
        self.inputs, self.targets = inputs, targets

    def __iter__(self):
        yield from zip(self.inputs, self.targets)
""",
    "LookaheadLoader": """
class LookaheadLoader:
    def __init__(self, loader):
        self.iterator = iter(loader)
        self.next_batch = next(self.iterator, None)

    def __iter__(self):
        return self

    def __next__(self):
        if self.next_batch is None:
            raise StopIteration
        batch, self.next_batch = self.next_batch, next(self.iterator, None)
        return batch
""",
    "prefetch_batches": """
def prefetch_batches(loader, depth):
    buffer = collections.deque()
    for batch in loader:
        buffer.append(batch)
        if len(buffer) > depth:
            yield buffer.popleft()
    yield from buffer
""",
    "load_in_background": """
def load_in_background(loader):
    batch_queue = queue.Queue(maxsize=2)

    def produce_batches():
        for batch in loader:
            batch_queue.put(batch)
        batch_queue.put(None)

    threading.Thread(target=produce_batches, daemon=True).start()
    while (batch := batch_queue.get()) is not None:
        yield batch
""",
    "start_producer": """
def start_producer(loader, pass_count):
    batch_queue = queue.Queue(maxsize=4)

    def produce_batches():
        for _ in range(pass_count):
            for batch in loader:
                batch_queue.put(batch)
            batch_queue.put(None)

    threading.Thread(target=produce_batches, daemon=True).start()
    return batch_queue
""",
}


def prepend_definitions(sections):
    """Join `sections` into a script, after the imports and definitions that they use."""
    code = "\n".join(sections)
    definitions = [text.strip() for name, text in DEFINITIONS.items() if f"{name}(" in code]
    code = "\n\n\n".join([LOGGING_SETUP.strip(), *definitions, *sections])
    imports = [statement for name, statement in IMPORTS.items() if re.search(rf"\b{name}[.(]", code)]
    return "\n".join(imports) + f"\n\n{code}\n"
