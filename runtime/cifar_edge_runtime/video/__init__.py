"""Frames from files, cameras and streams. Only `sources` may be imported without PyAV."""
