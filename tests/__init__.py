import gc

# Imports and traces make many objects, and little garbage. Set here, it reaches the tests' own
# started processes too, before they import TensorFlow.
gc.set_threshold(50_000, 3, 3)
