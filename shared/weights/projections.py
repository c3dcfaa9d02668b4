"""The weights of an attention layer, which every family has under the same names."""

from torch import nn

from shared.weights.linear import Affine, Linear, Weights, within


class Projections(nn.Module):
    """An attention layer's four linears, and the RMS norms of Q and K."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.q = Linear(within(weights, "q"))
        self.k = Linear(within(weights, "k"))
        self.v = Linear(within(weights, "v"))
        self.o = Linear(within(weights, "o"))
        self.norm_q = Affine(within(weights, "norm_q"))
        self.norm_k = Affine(within(weights, "norm_k"))
