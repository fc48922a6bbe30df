"Hands the dependencies in settings.ini to setuptools; the rest of the metadata is in pyproject.toml."

from configparser import ConfigParser

from setuptools import setup

config = ConfigParser()
config.read("settings.ini", encoding="utf-8")
lists = {key.removesuffix("_requirements"): value.split() for key, value in config["DEFAULT"].items()}
setup(install_requires=lists.pop("requirements"), extras_require=lists)
