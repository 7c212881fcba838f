"""Ships the top-level conf/ inside the package, as engine/conf. Everything else is in pyproject.toml."""

from setuptools import find_packages, setup

setup(packages=[*find_packages(include=["engine*"]), "engine.conf"], package_dir={"engine.conf": "conf"})
