"""Plots and the HTML report. Needs the `report` extra, and no torch."""
