"""How a model is run: precision, memory layout, compilation, CUDA graphs, ranks and CPU workarounds."""
