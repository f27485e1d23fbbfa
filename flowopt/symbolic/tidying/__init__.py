"""The rules behind `tidy`."""
