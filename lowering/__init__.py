"""How an op runs: selection, the Inductor lowering, kernels and transports. Private."""
