"""Copies the JavaScript client into wheels, for the demo page. All else is in setup.cfg."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithClient(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:  # An editable install reads the checkout's own.
            page = Path(self.build_lib, "bert_blocks/cli/demo_page")
            self.copy_tree("clients/js/src", str(page / "client"))


setup(cmdclass={"build_py": BuildWithClient})
