"""Running functions of tensors quickly: recorded once, then replayed, compiled or captured.

Importing this package imports torch.
"""

from rlcore._programs.program import Program
from rlcore._programs.watching import changing

__all__ = ["Program", "changing"]
