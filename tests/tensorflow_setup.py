"""TensorFlow's settings for tiny models, which it takes longer to trace than to run."""

import keras
import tensorflow as tf
from tensorflow.python.util import tf_stack


def set_up_for_tests():
    if keras.backend.backend() == "tensorflow":
        # For the mirrored strategies. It has to be set before TensorFlow first runs anything.
        cpu = tf.config.list_physical_devices("CPU")[0]
        devices = [tf.config.LogicalDeviceConfiguration()] * 4
        tf.config.set_logical_device_configuration(cpu, devices)
        skip_op_tracebacks()


def skip_op_tracebacks():
    """Gives every op in a graph one and the same Python stack, in place of its own.

    Recording and copying the stacks takes a fifth of a trace. They serve only to say where an op
    was made, when it fails at run time.
    """
    stack = tf_stack.extract_stack()
    tf_stack.extract_stack = lambda stacklevel=1: stack
    tf.debugging.disable_traceback_filtering()  # It wraps every op, and hides frames that help.


def use_grappler(used):
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": not used})
