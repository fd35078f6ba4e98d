"""Many fits of one regression whose designs or rows differ, as batches that share their work."""
