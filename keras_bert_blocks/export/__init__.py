"""SavedModel and TFLite files, checked against the source model before they are written."""
