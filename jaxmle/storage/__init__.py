"""Saved fits: a zip of JSON and arrays that every later release opens."""
