"""From a graph of torch's operators to one of layers, attention and fused pointwise operators."""
