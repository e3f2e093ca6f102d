"""An agent's greedy policy as one ONNX file."""

from rlcore.learning.export.greedy import ExportError
from rlcore.learning.export.onnx_file import export

__all__ = ["ExportError", "export"]
