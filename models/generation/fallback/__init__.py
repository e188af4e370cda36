"""Generation for a model that cannot use the paged cache, and so keeps its own."""
