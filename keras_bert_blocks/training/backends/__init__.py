"""How each backend takes a gradient and compiles a step. Only the one in use is imported."""
