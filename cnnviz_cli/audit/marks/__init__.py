"""Finds stamps, stickers, borders and corners that decide a class."""
