"""Each piece of PyG's code that a shortcut stands for. Run it to print the installed digests."""

from torch_geometric import EdgeIndex, utils
from torch_geometric import nn as pyg
from torch_geometric.nn.conv import gcn_conv

from gcnkern.pyg import _changes, _internals, accelerate


def surveys():
    layers = pyg.GCNConv(1, 1), pyg.ChebConv(1, 1, 1), pyg.APPNP(1, 0.1), pyg.GraphConv(1, 1)
    layers += (pyg.GINConv(pyg.Linear(1, 1)),)
    owners = vars(pyg) | {type(layer).__name__: type(accelerate(layer)) for layer in layers}
    owners |= dict.fromkeys(
        ["gather", "propagate", "general propagate", "aggregate"], owners["GCNConv"]
    )
    owners |= {"gcn_norm": gcn_conv.gcn_norm, "spmm": utils.spmm, "softmax": utils.softmax}
    owners |= {"EdgeIndex": EdgeIndex, "remove_self_loops": utils.remove_self_loops}
    return {piece: _changes.Survey(piece, owners[piece]) for piece in _internals.STOOD_FOR}


if __name__ == "__main__":
    for piece, survey in surveys().items():
        print(f"{piece}: {survey.digest} {survey.change or 'is known'}")
