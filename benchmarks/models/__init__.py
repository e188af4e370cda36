"""The built-in handlers on real models, against the libraries that they replace."""
