"""The built-in handlers. Importing this package loads no torch: only its modules do."""
