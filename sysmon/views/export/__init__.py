"""Exporters to the file formats of other programs, with one module per format."""
