"""The spatial construction of Bruna, Zaremba, Szlam and LeCun."""

import math
import numbers

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from gcnkern import _checks
from gcnkern._backend.kernels import accumulation_dtype
from gcnkern._graph.graph import Graph, matrix_of
from gcnkern._ops import products
from gcnkern._ops.dense import is_autocasting
from gcnkern._ops.operator import Operator
from gcnkern._ops.pattern import Pattern, build_pattern
from gcnkern.nn._structured import Structured


class LocallyConnected(Structured):
    """A convolution of [..., nodes, in_channels] whose weights are not shared between nodes.

    A node's neighbourhood is itself and the nodes that send to it with a weight above `threshold`.
    Column e of `edge_index` names a neighbour and its node, and `weight[e]` is their own
    [out_channels, in_channels] matrix. `bias` is [nodes, out_channels].
    """

    _buffer_name = "edge_index"
    edge_index: Tensor
    bias: torch.nn.Parameter | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        graph: Graph,
        threshold: float = 0.0,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.in_channels = _checks.check_integer(in_channels, "in_channels", 1)
        self.out_channels = _checks.check_integer(out_channels, "out_channels", 1)
        edge_index = _neighbourhoods(graph, threshold)
        self.num_nodes = graph.shape[0]
        shape = edge_index.shape[1], self.out_channels, self.in_channels
        _checks.check_size(math.prod(shape), "neighbours x out_channels x in_channels")
        self.register_buffer("edge_index", edge_index)
        self.weight = torch.nn.Parameter(torch.empty(shape, device=graph.device))
        biases = self.weight.new_empty(self.num_nodes, self.out_channels)
        self.register_parameter("bias", torch.nn.Parameter(biases) if bias else None)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Uniform within 1 / sqrt(inputs), as in torch's Linear, for each node's own inputs."""
        nodes = self.edge_index[1]
        sizes = nodes.new_zeros(self.num_nodes).index_add(0, nodes, torch.ones_like(nodes))
        bounds = (sizes * self.in_channels).rsqrt().index_select(0, nodes)
        self.weight.uniform_(-1, 1).mul_(bounds[:, None, None])
        if self.bias is not None:
            self.bias.zero_()

    def forward(self, x: Tensor) -> Tensor:
        self._check_input(x)
        pattern = self._pattern_for(x)
        weight = self.weight.to(accumulation_dtype(x.dtype))
        # The layer is one sparse matrix over (node, channel) pairs, and each sample is a column.
        batch = x.shape[:-2]
        samples = x.reshape(math.prod(batch), pattern.shape[1]).t().contiguous()
        out = products.spmm(Operator(pattern, weight.flatten()), samples)
        out = out.t().contiguous().view(*batch, self.num_nodes, self.out_channels)
        return out if self.bias is None else out + self.bias.to(out.dtype)

    def _check_input(self, x: Tensor) -> None:
        _checks.check_features(x)
        if x.shape[-2:] != (self.num_nodes, self.in_channels):
            raise ValueError(
                f"x must have shape [..., {self.num_nodes}, {self.in_channels}] (nodes,"
                f" in_channels), got {list(x.shape)}"
            )
        if self.edge_index.shape[-1] != self.weight.shape[0]:
            raise ValueError(
                f"edge_index has {self.edge_index.shape[-1]} neighbours but weight has"
                f" {self.weight.shape[0]}"
            )
        if x.dtype is not self.weight.dtype and not is_autocasting(x):
            raise TypeError(f"x is {x.dtype} but the layer's weights are {self.weight.dtype}")

    def _prepare(self, structure: Tensor, name: str) -> Pattern:
        """The pattern over (node, channel) pairs, with its entries in the order of `weight`."""
        senders, receivers = _checks.check_edge_index(structure, name)
        # Checked before it is expanded, so that an error names a node.
        build_pattern((senders, receivers), (self.num_nodes, self.num_nodes), name)

        def pairs(nodes: Tensor, channels: int) -> Tensor:
            steps = torch.arange(channels, dtype=torch.int32, device=nodes.device)
            return nodes.int().unsqueeze(1) * channels + steps

        rows, columns = torch.broadcast_tensors(
            pairs(receivers, self.out_channels).unsqueeze(2),
            pairs(senders, self.in_channels).unsqueeze(1),
        )
        shape = self.num_nodes * self.out_channels, self.num_nodes * self.in_channels
        return build_pattern((columns.flatten(), rows.flatten()), shape, name)

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, nodes={self.num_nodes},"
            f" neighbours={self.edge_index.shape[1]}, bias={self.bias is not None}"
        )


def _neighbourhoods(graph: Graph, threshold: float) -> Tensor:
    """An edge list sorted by receiver and then sender, with one loop at each node."""
    given = matrix_of(graph)
    given.check_square("LocallyConnected")
    if given.kind in ("laplacian", "scaled_laplacian"):
        raise ValueError(f"LocallyConnected needs an adjacency, but graph is a {given.kind}")
    if not isinstance(threshold, numbers.Real) or isinstance(threshold, bool):
        raise TypeError(f"threshold must be a number, got {threshold!r}")
    if not threshold >= 0:
        raise ValueError(f"threshold must be at least 0, got {threshold}")
    matrix = graph.to_scipy()
    if np.isnan(matrix.data).any():
        raise ValueError("graph's weights must be numbers, got nan")
    matrix.data = matrix.data > float(threshold)
    kept = scipy.sparse.csr_array(matrix + scipy.sparse.identity(graph.shape[0], bool, "csr"))
    receivers, senders = kept.sorted_indices().nonzero()
    return torch.from_numpy(np.stack([senders, receivers])).to(graph.device, torch.int64)
