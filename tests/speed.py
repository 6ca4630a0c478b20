"""Settings that make TensorFlow quicker with tiny models, which it traces longer than it runs."""

import tensorflow as tf
from tensorflow.python.util import tf_stack


def skip_op_tracebacks():
    """Gives every op in a graph one and the same Python stack, in place of its own.

    Recording and copying the stacks takes a quarter of a trace. They serve only to say where an
    op was made, when it fails at run time.
    """
    stack = tf_stack.extract_stack()
    tf_stack.extract_stack = lambda stacklevel=1: stack
    tf.debugging.disable_traceback_filtering()  # It wraps every op, and hides frames that help.


def use_grappler(used):
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": not used})
