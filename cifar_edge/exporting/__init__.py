"""Export from Python: a run, any torch module or an ONNX file."""

from cifar_edge.exporting.modules import export_module
from cifar_edge.exporting.onnx_files import export_onnx
from cifar_edge.exporting.runs import export_run

__all__ = ["export_module", "export_onnx", "export_run"]
