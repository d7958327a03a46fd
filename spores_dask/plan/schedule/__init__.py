"""The last step of extraction: the candidates become stages, are placed on the real partitions, and one is chosen."""
