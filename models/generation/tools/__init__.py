"""Tool calls: offering functions to a model, and enforcing or reading its calls of them."""
