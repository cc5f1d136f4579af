"""A torch module and a card in, a verified file out."""

# Turns telemetry off before anything here, or torch's exporter, imports onnxruntime.
import cifar_edge_runtime.session  # noqa: F401
