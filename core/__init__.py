"""What oracle and client compute alike: queries, losses, probe directions, file formats and export."""

from .export import export
from .plugin import Plugin

__all__ = ["Plugin", "export"]
