"""PyTorch Geometric's layers on gcnkern's kernels. They stay `MessagePassing` layers."""

try:
    import torch_geometric  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"gcnkern.pyg needs PyTorch Geometric ({error}): run `pip install torch_geometric`, or"
        " use the layers in gcnkern.nn, which do not",
        name=error.name,
    ) from error

from gcnkern._accelerate import accelerate, report
from gcnkern.pyg._layers import ChebConv, GCNConv, SAGEConv

__all__ = ["ChebConv", "GCNConv", "SAGEConv", "accelerate", "report"]
