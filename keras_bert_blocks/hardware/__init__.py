"""`bert-blocks check`: whether this machine's devices give the CPU's results."""
