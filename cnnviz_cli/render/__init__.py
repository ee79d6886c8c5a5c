"""Draws overlays, sheets, figures and pages."""
