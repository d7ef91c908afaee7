"""For Lightning under the import name `lightning`."""

import lightning.pytorch as pl

from sysmon.instrumentation.lightning_callback import LightningCallbackMixin
from sysmon.instrumentation.lightning_dispatch import patch_hook_dispatch


class SysmonCallback(LightningCallbackMixin, pl.Callback):  # type: ignore[misc]
    """`Trainer(callbacks=[SysmonCallback("resnet50")])`."""


def attach() -> None:
    patch_hook_dispatch(pl.trainer.call)
