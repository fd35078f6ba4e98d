"""The version, which the build and saved fits read."""

__version__ = "0.1.0.dev0"
