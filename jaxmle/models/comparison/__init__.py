"""Whether two regressions can be compared: that their data are the same, and that one is nested in the other."""
