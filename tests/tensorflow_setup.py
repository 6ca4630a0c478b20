"""TensorFlow's settings for tiny models, which it takes longer to trace than to run."""

import keras
import tensorflow as tf


def set_up_for_tests():
    if keras.backend.backend() == "tensorflow":
        # For the mirrored strategies. It has to be set before TensorFlow first runs anything.
        cpu = tf.config.list_physical_devices("CPU")[0]
        devices = [tf.config.LogicalDeviceConfiguration()] * 4
        tf.config.set_logical_device_configuration(cpu, devices)
        tf.debugging.disable_traceback_filtering()  # It wraps every op, and hides helpful frames.


def use_grappler(used):
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": not used})
