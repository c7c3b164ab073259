"""The class that an earlier release gave PyG's Linear, and that its pickles name."""

from typing import Any

from torch_geometric import nn as pyg

from gcnkern.pyg._redirected import convert_module


class Linear(pyg.Linear):
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = pyg.Linear
        convert_module(self).__setstate__(state)
