"""The adapter for Lightning when it is imported as `pytorch_lightning`."""

import pytorch_lightning as pl

from sysmon.instrumentation.lightning_callback import LightningCallbackMixin
from sysmon.instrumentation.lightning_dispatch import patch_hook_dispatch


class SysmonCallback(LightningCallbackMixin, pl.Callback):  # type: ignore[misc]
    """Records a Lightning run: `Trainer(callbacks=[SysmonCallback("resnet50")])`."""


def attach() -> None:
    """Instrument every `Trainer`. `sysmon run` calls this when the script imports Lightning."""
    patch_hook_dispatch(pl.trainer.call)
