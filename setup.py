"""Packaging. The metadata is in pyproject.toml; this maps ``configs/`` into the package."""

from pathlib import Path

from setuptools import find_packages, setup

folders = {path.parent for path in Path("configs").rglob("*") if path.suffix in (".yaml", ".py")}
configs = sorted(".".join(("panet_d2", *folder.parts)) for folder in folders)

setup(
    packages=[*find_packages(include=["panet_d2*", "panet_cli"]), *configs],
    package_dir={"panet_d2.configs": "configs"},
    package_data={"": ["*.html", "py.typed"]}
    | {name: ["*.yaml", "*.py", "*.txt"] for name in configs},
)
