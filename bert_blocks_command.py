"""Starts `bert-blocks`.

It lies outside the package because importing that starts TensorFlow, whose log level must be set
first, and the library itself changes no global setting.
"""

import os
import sys


def main() -> int:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    from keras_bert_blocks import cli

    return cli.main()


if __name__ == "__main__":
    sys.exit(main())
