"""Puts `treadle.pth` into site-packages itself, which pyproject.toml cannot say."""

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithStartupFile(build_py):
    def run(self):
        super().run()
        # An editable install throws `build_lib` away, and makes its wheel of `install_lib`.
        folder = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.copy_file("src/treadle/compat/site/treadle.pth", folder)


setup(cmdclass={"build_py": BuildWithStartupFile})
