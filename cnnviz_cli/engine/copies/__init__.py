"""Finding pictures that are edited copies of one another, from small grey thumbnails."""
